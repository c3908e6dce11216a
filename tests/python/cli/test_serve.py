"""`latenta serve`, as its users reach it: over HTTP on the loopback address."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai import BadRequestError
from plain_models import build_plain
from transformers import AutoConfig, AutoTokenizer

from latenta.cli import main, sample
from models import save_with_tokenizer
from servers import served

QUESTIONS = ["What is the capital of France?", "Count from one to ten.", "Name a planet."]
NEW_TOKENS = 16


@pytest.fixture
def client(trained, tmp_path):
    with served(tmp_path, "--dtype=float32", "--cache-tokens=2048") as client:
        yield client


def test_concurrent_and_streamed_chats_get_the_stock_models_answers(trained, client, tmp_path):
    original, folder = trained[0], sample.SOURCE
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]

    def expected(chat):
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        out = original.generate(**ids, max_new_tokens=NEW_TOKENS, do_sample=False)
        return tokenizer.decode(out[0, ids["input_ids"].shape[1] :], skip_special_tokens=True)

    def ask(chat, stream):
        options = {"max_tokens": NEW_TOKENS, "temperature": 0, "stream": stream}
        reply = client.chat.completions.create(model=folder, messages=chat, **options)
        if not stream:
            return reply.choices[0].message.content
        pieces = [
            x.choices[0].delta.content for x in reply if x.choices and x.choices[0].delta.content
        ]
        assert len(pieces) > 1
        return "".join(pieces)

    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(ask, chats * 2, [False] * 3 + [True] * 3))
    assert answers == [expected(chat) for chat in chats] * 2
    assert "Paris" in answers[0]
    tools = [{"type": "function", "function": {"name": "f"}}]
    with pytest.raises(BadRequestError, match="tools: transformers cannot parse"):
        client.chat.completions.create(model=folder, messages=chats[0], tools=tools)
    asked = {"state": "Sky.", "questions": {"q": {"type": "noul", "instructions": "Is it blue?"}}}
    assert 0 < client.post("systemone", cast_to=object, body=asked)["answers"]["q"]["noul"] < 1
    with pytest.raises(BadRequestError, match="state: the prompt has"):
        client.post("systemone", cast_to=object, body=asked | {"state": "Sky. " * 2048})
    assert max(map(int, (tmp_path / "calls").read_text().split())) > 1
    log = (tmp_path / "log").read_text()
    assert "runs in float32, on latenta's" in log
    assert not re.search("warn|%\\|", log, re.IGNORECASE)
    assert "http://127.0.0.1:" in log


def test_a_long_prompt_is_cut_into_steps_while_a_stream_flows(tmp_path):
    folder = save_with_tokenizer(build_plain("llama"), tmp_path / "model")

    def longest_step(**fields):
        (tmp_path / "tokens").write_text("")
        reply = client.completions.create(model=folder, max_tokens=3, temperature=0, **fields)
        return max(map(int, (tmp_path / "tokens").read_text().split())), reply.choices[0].text

    with served(tmp_path, folder, "--cache-tokens=8192") as client:
        assert longest_step(prompt="w4 " + "w5 w6 " * 500)[0] == 1001
        (tmp_path / "slow").touch()
        with client.completions.create(
            model=folder, prompt="w7", max_tokens=4000, stream=True
        ) as stream:
            next(stream)
            steps = [longest_step(prompt="w8 w9 " * 500, **more) for more in ({}, {"seed": 1})]
    assert [size for size, _ in steps] == [193, 192]
    assert steps[0][1] == steps[1][1]


def test_what_cannot_be_served_is_said_before_anything_loads(tmp_path, capsys):
    AutoConfig.for_model("gpt2").save_pretrained(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = f"--port={taken.getsockname()[1]}"
        assert main(["serve", str(tmp_path), port]) == 1
        assert "Address already in use" in capsys.readouterr().err
    assert main(["serve", str(tmp_path), port]) == 1
    assert "latenta knows MLA and M-RoPE models, and gemma" in capsys.readouterr().err
    AutoConfig.for_model("deepseek_v3").save_pretrained(tmp_path)
    assert main(["serve", str(tmp_path), port]) == 1
    assert "has no tokenizer" in capsys.readouterr().err
    AutoConfig.for_model("deepseek_v4").save_pretrained(tmp_path)
    assert main(["serve", str(tmp_path), port]) == 1
    assert "no continuous batching" in capsys.readouterr().err
