"""`latenta serve`, as its users reach it: over HTTP on the loopback address."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai import BadRequestError
from transformers import AutoConfig, AutoTokenizer

from latenta.cli import main
from servers import served

QUESTIONS = ["What is the capital of France?", "Count from one to ten.", "Name a planet."]
NEW_TOKENS = 16


@pytest.fixture
def client(trained, tmp_path):
    with served(tmp_path, trained[1], "--dtype=float32", "--cache-tokens=2048") as client:
        yield client


def test_concurrent_and_streamed_chats_get_the_original_models_answers(trained, client, tmp_path):
    original, folder = trained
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
    assert "Attention runs on latenta's" in log
    assert "http://127.0.0.1:" in log


def test_what_cannot_be_served_is_said_before_anything_loads(tmp_path, capsys):
    AutoConfig.for_model("llama").save_pretrained(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = f"--port={taken.getsockname()[1]}"
        assert main(["serve", str(tmp_path), port]) == 1
        assert "Address already in use" in capsys.readouterr().err
    assert main(["serve", str(tmp_path), port]) == 1
    assert "`latenta convert` rewrites" in capsys.readouterr().err
    AutoConfig.for_model("deepseek_v3").save_pretrained(tmp_path)
    assert main(["serve", str(tmp_path), port]) == 1
    assert "has no tokenizer" in capsys.readouterr().err
    AutoConfig.for_model("deepseek_v4").save_pretrained(tmp_path)
    assert main(["serve", str(tmp_path), port]) == 1
    assert "no continuous batching" in capsys.readouterr().err
