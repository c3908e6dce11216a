"""Each field of a request to `latenta serve` is honoured, or gets a 400 that names it."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import openai
import pytest
import torch
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import GenerationConfig, PreTrainedTokenizerFast

from models import VOCABULARY, build
from servers import served

pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),  # /v1/completions
]

NAME, CACHE, NEW = "tiny", 256, 12
ENDS, CALL, THOUGHT = [93, 94], 95, 96
WORDS = [f"w{i}" for i in range(CALL)]
WORDS += ['<call>{"name":"f","arguments":{"x":1}}</call>', "<think>hmm</think>"]
TOKENIZER = Tokenizer(WordLevel({f"▁{x}": i for i, x in enumerate(WORDS)}, unk_token="▁w0"))
TOKENIZER.pre_tokenizer, TOKENIZER.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
TEMPLATE = (
    "{% if tools %}w5 {% endif %}{% if polite %}w6 {% endif %}{% for x in messages %}"
    "{% if x.role == 'system' %}w7 {% endif %}{% if x.content %}{{ x.content }} {% endif %}"
    "{% for call in x.tool_calls %}{{ call.function.arguments.word }} {% endfor %}{% endfor %}w9"
)
REPLY = {
    "start_anchor": "w9",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {
            "open": "<call>",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close_pattern": r"\s*w9[34]", "content": "text"},
    },
}
PROMPT, IDS = "w1 w2 w3 w9", [1, 2, 3, 9]
CHAT = [{"role": "user", "content": "w1 w2 w3"}]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
ROUTES = {
    "chat/completions": ({"messages": CHAT}, chat_create_params.CompletionCreateParamsStreaming),
    "completions": ({"prompt": PROMPT}, completion_create_params.CompletionCreateParamsStreaming),
    "responses": ({"input": "w1 w2 w3"}, response_create_params.ResponseCreateParamsStreaming),
}


@pytest.fixture(scope="module")
def stock():
    """Its generation config is greedy in the manner of Qwen2-VL's. It ends only when forced to."""
    model = build("deepseek_v3")
    model.lm_head.weight.data[ENDS[0] :] = 0
    model.lm_head.weight.data *= 2
    model.generation_config = GenerationConfig(
        do_sample=True, top_k=1, top_p=0.001, repetition_penalty=1.3, eos_token_id=ENDS
    )
    assert len(WORDS) == VOCABULARY
    return model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="module")
def client(stock, folder):
    stock.save_pretrained(folder / NAME)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=TOKENIZER, chat_template=TEMPLATE)
    tokenizer.response_template = REPLY
    tokenizer.save_pretrained(folder / NAME)
    options = [f"--cache-tokens={CACHE}", "--allow-host=proxy.test", "--threads=1"]
    with served(folder, NAME, *options) as client:
        yield client


@pytest.fixture
def slowly(client, folder):
    """A long answer takes ten seconds, so a test can act in the middle of it."""
    (folder / "calls").write_text("")
    (folder / "slow").touch()
    yield
    (folder / "slow").unlink()


def expected(stock, ids=IDS, seed=None, **options):
    """What the stock model's `generate` says."""
    if seed is not None:
        torch.manual_seed(seed)
    options = {"max_new_tokens": NEW, "top_k": 0, "top_p": 1.0} | options
    out = stock.generate(torch.tensor([ids]), do_sample=seed is not None, **options)
    return " ".join(WORDS[i] for i in out[0, len(ids) :] if i not in ENDS)


def ask(client, route="chat/completions", stream=False, **fields):
    """Returns the text, the reason for its end, and the number of its tokens."""
    limit = "max_output_tokens" if route == "responses" else "max_tokens"
    fields = ROUTES[route][0] | {"model": NAME, limit: NEW} | fields
    own = {x: fields.pop(x) for x in ("model", *ROUTES[route][0])} | {"stream": stream}
    if route == "responses":
        reply = client.responses.create(**own, extra_body=fields)
        if stream:
            *events, last = reply
            reply = last.response
            assert last.type == f"response.{reply.status}"
            deltas = [x.delta for x in events if x.type == "response.output_text.delta"]
            assert "".join(deltas) == reply.output_text
        reason = {"completed": "stop", "incomplete": "length"}[reply.status]
        return reply.output_text, reason, reply.usage.output_tokens
    create = client.completions.create if route == "completions" else client.chat.completions.create
    reply = create(**own, stream_options={"include_usage": True}, extra_body=fields)
    chunks = list(reply) if stream else [reply]
    assert {chunk.model for chunk in chunks} == {NAME}
    choices = [choice for chunk in chunks for choice in chunk.choices]
    if route == "completions":
        text = "".join(x.text for x in choices)
        assert text[:1] in ("", " ")  # It continues the prompt.
        text = text[1:]
    else:
        text = "".join((x.delta if stream else x.message).content or "" for x in choices)
    return text, choices[-1].finish_reason, chunks[-1].usage.completion_tokens


def refusal(client, route="chat/completions", **fields):
    with pytest.raises(openai.BadRequestError) as caught:
        client.post(route, cast_to=object, body=ROUTES[route][0] | fields)
    assert caught.value.type == "invalid_request_error"
    assert caught.value.body["message"].startswith(caught.value.param)
    return caught.value


each_route = pytest.mark.parametrize("route", ROUTES)
with_choices = pytest.mark.parametrize("route", ["chat/completions", "completions"])
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@each_route
@streamed_or_not
def test_the_checkpoints_settings_are_the_defaults(client, stock, folder, route, stream):
    assert expected(stock) != expected(stock, repetition_penalty=1.0)
    (folder / "calls").write_text("")
    assert ask(client, route, stream) == (expected(stock), "length", NEW)
    assert len((folder / "calls").read_text().split()) >= NEW


@each_route
@pytest.mark.parametrize("options", [{}, {"temperature": 1.7}, {"top_p": 0.6}])
def test_a_seed_gives_the_stock_models_sample(client, stock, route, options):
    texts = [ask(client, route, seed == 1, seed=seed, **options)[0] for seed in (0, 1)]
    assert texts == [expected(stock, seed=seed, **options) for seed in (0, 1)]
    assert len({*texts, expected(stock)}) == 3


def test_requests_keep_their_own_settings_and_random_numbers(client, stock):
    cases = [{"seed": 5}, {"temperature": 2}, {}, {"temperature": 1e-30}, {"top_p": 0}] * 3
    with ThreadPoolExecutor(len(cases)) as pool:
        texts = [x[0] for x in pool.map(lambda case: ask(client, **case), cases)]
    assert set(texts[0::5]) == {expected(stock, seed=5)}
    assert len(set(texts[1::5])) == 3
    assert {*texts[2::5], *texts[3::5], *texts[4::5]} == {expected(stock)}
    after = [(ask(client, seed=5), ask(client, temperature=2))[1] for _ in range(2)]
    assert after[0] != after[1]


def test_a_request_with_a_seed_shares_no_step_and_stalls_no_other(client, folder, slowly):
    options = {"model": NAME, "prompt": PROMPT, "stream": True}
    with client.completions.create(**options, max_tokens=250, temperature=0, seed=1) as long:
        next(long)
        ask(client, max_tokens=4)
        steps = (folder / "calls").read_text().split()
    assert set(steps) == {"1"}
    assert len(steps) < 2 * 250


@with_choices
def test_penalties_and_biases_follow_openais_formula(client, stock, route):
    def penalise(ids, scores):
        new = ids[0, len(IDS) :].tolist()
        for token in set(new):
            scores[0, token] -= 0.7 * new.count(token) - 1.5
        scores[0, 40] += 4
        return scores

    plain = {"repetition_penalty": 1.0}
    options = {"frequency_penalty": 0.7, "presence_penalty": -1.5, "logit_bias": {"40": 4}}
    text = ask(client, route, generation_config=json.dumps(plain), **options)[0]
    assert text == expected(stock, logits_processor=[penalise], **plain)
    for name in options:
        less = options | {name: None}
        assert ask(client, route, generation_config=json.dumps(plain), **less)[0] != text


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 3, "temperature": 1.5},
        {"min_p": 0.3, "repetition_penalty": 2.0},
        {"typical_p": 0.5, "no_repeat_ngram_size": 1, "suppress_tokens": list(range(40))},
    ],
)
def test_transformers_own_generation_config_is_honoured(client, stock, settings):
    given = GenerationConfig(do_sample=True, max_new_tokens=7, **settings).to_json_string()
    text = expected(stock, seed=3, max_new_tokens=7, **settings)
    assert ask(client, seed=3, generation_config=given) == (text, "length", 7)


@with_choices
@streamed_or_not
def test_stop_strings_end_the_answer(client, stock, route, stream):
    text = expected(stock)
    words = text.split()
    across = f"{words[3][1:]} {words[4]} {words[5][0]}"
    for stop in (words[2][1:], across, ["never", across, words[-1] + "!"]):
        end = text.index(stop if isinstance(stop, str) else across)
        tokens = text[: end + len(stop if isinstance(stop, str) else across)].count("w")
        assert ask(client, route, stream, stop=stop) == (text[:end], "stop", tokens)
    almost = [f"{words[1]} x", f"{words[-1]} w", "(w.*"]
    assert ask(client, route, stream, stop=almost) == (text, "length", NEW)


@with_choices
@streamed_or_not
@pytest.mark.parametrize("end", ENDS)
def test_each_end_token_ends_the_answer_even_at_the_limit(client, route, stream, end):
    forced = {"logit_bias": {end: 100}}
    assert ask(client, route, stream, max_tokens=1, **forced) == ("", "stop", 1)
    later = ask(client, route, stream, generation_config='{"min_new_tokens": 3}', seed=1, **forced)
    assert (len(later[0].split()), *later[1:]) == (3, "stop", 4)


def test_the_smallest_limit_holds(client):
    assert ask(client, max_tokens=None, max_completion_tokens=3)[1:] == ("length", 3)
    assert ask(client, max_tokens=2, max_completion_tokens=3)[1:] == ("length", 2)


def test_answers_that_outgrow_the_cache_are_cut_and_none_is_lost(client, stock):
    prompts = [[i + 1] * 120 + [9] for i in range(2)] + [[5] * (CACHE - 1)]

    def complete(ids):
        prompt = " ".join(WORDS[i] for i in ids)
        return ask(client, "completions", ids[0] % 2 == 0, prompt=prompt, max_tokens=10**6)

    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(complete, prompts))
    for ids, answer in zip(prompts, answers, strict=True):
        new = CACHE - len(ids)
        assert answer == (expected(stock, ids, max_new_tokens=new), "length", new)


@streamed_or_not
def test_a_prompt_that_is_too_long_is_refused_before_the_stream(client, stream):
    text = "w1 " * CACHE
    chat = [{"role": "user", "content": text}]
    for route, (name, value) in zip(
        ROUTES, {"messages": chat, "prompt": text, "input": text}.items(), strict=True
    ):
        error = refusal(client, route, stream=stream, **{name: value})
        assert (error.param, error.code) == (name, "context_length_exceeded")
        assert "--cache-tokens" in error.message


@pytest.mark.parametrize("options", [{}, {"seed": 1, "temperature": 0}])
@pytest.mark.parametrize("ending", ["leaves", "stops"])
def test_generation_ends_with_its_request(client, stock, folder, options, ending, slowly):
    if ending == "stops":
        ask(client, stop="w", max_tokens=250, **options)
    else:
        with client.completions.create(model=NAME, prompt=PROMPT, stream=True, **options) as stream:
            next(stream)
    steps = None
    while steps != (steps := len((folder / "calls").read_text().split())):
        time.sleep(0.2)
    assert steps < 2 * 240
    assert ask(client, max_tokens=2, **options)[0] == expected(stock, max_new_tokens=2)


def test_tools_and_reasoning_are_parsed(client):
    options = {"model": NAME, "messages": CHAT, "tools": [TOOL], "presence_penalty": 2}
    options["logit_bias"] = {THOUGHT: 100, CALL: 99.5, ENDS[0]: 99}
    options["extra_body"] = {"generation_config": '{"repetition_penalty": 1}'}
    reply = client.chat.completions.create(**options, stop="hmm")
    with client.chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in (reply.choices, streamed.choices):
        (call,) = choice.message.tool_calls
        assert (call.function.name, call.function.arguments) == ("f", '{"x": 1}')
        assert (choice.message.reasoning_content, choice.finish_reason) == ("hmm", "tool_calls")
    assert reply.usage.prompt_tokens == len(IDS) + 1


def test_a_response_holds_its_tool_call(client):
    tools = [{"type": "function", **TOOL["function"]}]
    only = {"suppress_tokens": [i for i in range(VOCABULARY) if i != CALL]}
    more = {"max_output_tokens": 1, "generation_config": json.dumps(only)}
    reply = client.responses.create(model=NAME, input=CHAT, tools=tools, extra_body=more)
    (call,) = (x for x in reply.output if x.type == "function_call")
    assert (call.name, call.arguments, reply.tools[0].name) == ("f", '{"x": 1}', "f")


def test_each_part_of_a_conversation_reaches_the_prompt(client, stock):
    function = {"name": "f", "arguments": '{"word": "w30"}'}
    chat = [
        {"role": "developer", "content": "w10"},
        {"role": "system", "content": "w11"},
        {"role": "user", "content": [{"type": "text", "text": x} for x in ("w12", "w13")]},
        {"role": "assistant", "content": "w20", "refusal": None, "annotations": []},
        {"role": "tool", "content": "w40", "tool_call_id": "1"},
    ]
    items = [*deepcopy(chat[1:3]), {"role": "assistant", "content": "w20"}]
    chat[3]["tool_calls"] = [{"id": "1", "type": "function", "function": function}]
    items.append({"type": "function_call", "call_id": "1", **function})
    items.append({"type": "function_call_output", "call_id": "1", "output": "w40"})
    text = expected(stock, [5, 6, 7, 10, 7, 11, 12, 13, 20, 30, 40, 9])
    polite = {"chat_template_kwargs": {"polite": True}}
    assert ask(client, messages=chat, tools=[TOOL], **polite)[0] == text
    flat = [{"type": "function", "strict": None, **TOOL["function"]}]
    assert (
        ask(client, "responses", input=items, instructions="w10", tools=flat, **polite)[0] == text
    )
    assert ask(client, tools=[TOOL], tool_choice="none")[0] == expected(stock)


def test_a_reply_can_be_sent_back(client, stock):
    options = {"model": NAME, "extra_body": {"max_output_tokens": NEW}}
    output = client.responses.create(input=CHAT, **options).output
    message = client.chat.completions.create(model=NAME, messages=CHAT, max_tokens=NEW).choices[0]
    text = expected(stock, [1, 2, 3, *map(WORDS.index, expected(stock).split()), *IDS])
    assert client.responses.create(input=[*CHAT, *output, *CHAT], **options).output_text == text
    assert ask(client, messages=[*CHAT, message.message.model_dump(), *CHAT])[0] == text


def test_neutral_values_are_taken(client, stock):
    neutral = {"n": 1, "logprobs": False, "response_format": {"type": "text"}, "store": False}
    neutral |= {"tool_choice": "auto", "tools": [], "stop": [], "user": "me", "audio": None}
    assert ask(client, **neutral)[0] == expected(stock)


@each_route
def test_no_field_of_openais_takes_a_value_of_the_wrong_type(client, route):
    names = {*ROUTES[route][1].__annotations__, "generation_config", "unheard_of"}
    assert len(names) > 15
    for name in names:
        assert refusal(client, route, **{name: [[0.5]]}).param.startswith(name)


def said(**fields):
    return {"messages": [CHAT[0] | fields]}


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
REFUSED = {
    "chat/completions": [
        *({"n": x} for x in (2, 0, True)),
        {"logprobs": True},
        {"top_logprobs": 2},
        {"response_format": {"type": "json_object"}},
        {"tool_choice": "required", "tools": [TOOL]},
        {"tool_choice": {"type": "function", "function": {"name": "f"}}, "tools": [TOOL]},
        {"parallel_tool_calls": False, "tools": [TOOL]},
        {"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]},
        {"tools": [{"type": "custom", "custom": {"name": "f"}}]},
        {"functions": [TOOL["function"]]},
        {"reasoning_effort": "low"},
        {"modalities": ["audio"]},
        {"store": True},
        {"service_tier": "flex"},
        {"stream_options": {"include_obfuscation": True}},
        {"stream_options": {"unheard_of": 1}},
        {"model": "another"},
        *({"temperature": x} for x in (-1, 2.5, "1", True)),
        *({"max_tokens": x} for x in (0, -1, 1.5, True)),
        *({"logit_bias": x} for x in ({VOCABULARY: 1}, {-1: 1}, {"a": 1}, {1: 101})),
        {"top_p": 1.1},
        {"seed": 2**64},
        {"stop": ""},
        {"frequency_penalty": 3},
        *({"generation_config": x} for x in ("{", "[]", '{"num_beams": 2}', '{"top_k": -1}')),
        {"generation_config": '{"suppress_tokens": [97]}'},
        {"generation_config": json.dumps({"suppress_tokens": list(range(VOCABULARY))})},
        {"generation_config": '{"temperature": NaN}'},
        {"generation_config": '{"custom_generate": "some/code"}'},
        *({"chat_template_kwargs": {x: 1}} for x in ("truncation", "chat_template", "messages")),
        {"messages": []},
        {"messages": None},
        said(role="robot"),
        said(content=None),
        said(name="ann"),
        said(tool_call_id="1"),
        said(content=[IMAGE]),
        said(content=[{"type": "file", "file": {}}]),
        said(role="assistant", tool_calls=[{"function": {"name": "f", "arguments": "{"}}]),
    ],
    "completions": [
        {"suffix": "w1"},
        {"echo": True},
        {"best_of": 2},
        {"logprobs": 0},
        *({"prompt": x} for x in ("", None, ["w1", "w2"])),
    ],
    "responses": [
        {"previous_response_id": "resp_1"},
        {"background": True},
        {"truncation": "auto"},
        {"text": {"format": {"type": "json_object"}}},
        {"reasoning": {"effort": "low"}},
        {"include": ["message.output_text.logprobs"]},
        {"tools": [{"type": "web_search"}]},
        {"input": [{"type": "input_image", "image_url": "data:,"}]},
        {"input": [{"type": "item_reference", "id": "1"}]},
        {"input": [{"type": "reasoning", "summary": []}]},
    ],
}


@each_route
@streamed_or_not
def test_what_is_not_honoured_is_refused_by_name(client, route, stream):
    for fields in REFUSED[route]:
        assert refusal(client, route, stream=stream, **fields).param.startswith(next(iter(fields)))


def test_other_errors_have_openais_form_too(client):
    as_json = {"headers": {"Content-Type": "application/json"}}
    for route, content, status, word in [
        ("chat/completions", b"{", 400, "JSON object"),
        ("chat/completions", b"[]", 400, "JSON object"),
        ("completions", rb'{"prompt": "\ud800"}', 400, "prompt"),
        ("completions", rb'{"prompt": "w1", "\ud800": 1}', 400, ""),
        ("audio/transcriptions", b"{}", 400, "model"),
        ("systemone", b'{"state": "w1"}', 400, "questions"),
        (str(client.base_url.join("/load_model")), b'{"model": "another"}', 400, "model"),
        ("embeddings", b"{}", 404, "/v1/embeddings"),
        ("models", b"{}", 405, "POST"),
    ]:
        with pytest.raises(openai.APIStatusError) as caught:
            client.post(route, cast_to=object, content=content, options=as_json)
        assert caught.value.status_code == status
        assert word in caught.value.response.json()["error"]["message"]


@with_choices
@streamed_or_not
def test_a_failure_of_the_model_reaches_the_client(client, stock, folder, route, stream):
    (folder / "broken").touch()
    try:
        with pytest.raises(openai.APIError, match="a planted fault") as caught:
            ask(client, route, stream, seed=1)
    finally:
        (folder / "broken").unlink()
    assert caught.value.type == "server_error"
    assert ask(client, route)[0] == expected(stock)


def test_the_model_has_the_name_that_it_was_given(client):
    assert [x.id for x in client.models.list()] == [client.models.retrieve(NAME).id] == [NAME]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("another")


def test_other_sites_pages_are_refused(client):
    own = f"127.0.0.1:{client.base_url.port}"
    for name, value in [
        ("Host", "site.test"),
        ("Host", "localhost.site.test:80"),
        ("Origin", "http://site.test"),
        ("Origin", "http://127.0.0.1:1"),
        ("Origin", "null"),
    ]:
        with pytest.raises(openai.PermissionDeniedError, match=name):
            client.post(f"http://{own}/reset", cast_to=object, options={"headers": {name: value}})
    hosts = [{"Host": x} for x in ("localhost", "[::1]:80", "Proxy.test")]
    for headers in (*hosts, {"Origin": f"http://{own}"}):
        (model,) = client.models.list(extra_headers=headers)
        assert model.status == {"value": "loaded"}


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": "/home/user/photo.png"}},
        {"type": "video_url", "video_url": {"url": "file:///home/user/film.mp4"}},
        {"type": "input_audio", "input_audio": {"data": "/home/user/voice.wav"}},
    ],
)
def test_a_request_cannot_name_a_local_file(part):
    from latenta.integrations.transformers.server.fields import Part

    with pytest.raises(ValueError, match=rf"{part['type']}\.(url|format)"):
        Part.model_validate(part)
