"""`latenta serve`, as its users reach it: over HTTP on the loopback address."""

import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai import APIConnectionError, DefaultHttpxClient, OpenAI
from transformers import AutoConfig, AutoTokenizer

from latenta.cli import main

QUESTIONS = ["What is the capital of France?", "Count from one to ten.", "Name a planet."]
NEW_TOKENS = 16

# The model runs in a process of the server's, which imports this script again.
SERVER = """
import sys
from latenta._core.library import argument_names
from latenta.backends.native import NATIVE
from latenta.cli import main

native = NATIVE["mla_layer"]

def noted(resources, *args):
    native(resources, *args)
    given = dict(zip(argument_names("mla_layer"), args))
    if given.get("lengths") is None:  # A decode step
        with open(sys.argv[1], "a") as file:
            print(len(given["seq_lens"]), file=file)

NATIVE["mla_layer"] = noted
if __name__ == "__main__":
    sys.exit(main(sys.argv[2:]))
"""


@pytest.fixture
def client(trained, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (tmp_path / "server.py").write_text(SERVER)
    options = [f"--port={port}", "--dtype=float32", "--cache-tokens=2048"]
    command = [sys.executable, tmp_path / "server.py", tmp_path / "calls", "serve", trained[1]]
    with (tmp_path / "log").open("w") as log:
        server = subprocess.Popen([*command, *options], stdout=log, stderr=log)
    direct = DefaultHttpxClient(trust_env=False)
    client = OpenAI(
        base_url=f"http://127.0.0.1:{port}", api_key="none", http_client=direct, max_retries=0
    )
    try:
        for _ in range(600):
            assert server.poll() is None, (tmp_path / "log").read_text()
            try:
                client.get("/health", cast_to=object)
                break
            except APIConnectionError:
                time.sleep(0.5)
        yield client.with_options(base_url=f"http://127.0.0.1:{port}/v1", timeout=300)
    finally:
        server.terminate()
        server.wait(60)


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
    AutoConfig.for_model("deepseek_v4").save_pretrained(tmp_path)
    assert main(["serve", str(tmp_path), port]) == 1
    assert "no continuous batching" in capsys.readouterr().err
