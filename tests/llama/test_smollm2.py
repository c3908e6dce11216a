"""A real model in llama.cpp's programs. Float32 weights do not amplify attention's rounding."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from llama.models import write_smollm2
from llama.programs import BIN, GREETING, ROOT, run, served

QUESTIONS = [
    "What is the capital of France?",
    "Count from one to ten, in words.",
    "Repeat this sentence: The quick brown fox jumps over the lazy dog.",
    "List the days of the week, from Monday to Sunday.",
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = write_smollm2(tmp_path_factory.mktemp("smollm2") / "f32.gguf", "f32")
    yield path
    path.unlink()  # It takes half a gigabyte.


def test_the_perplexity_is_that_of_llama_cpp_alone(model):
    command = [BIN / "llama-perplexity", "-m", model, "-f", ROOT / "LICENSE", "-c", 384]
    stock, ours = (run([*command, "--chunks", 2, "-t", 2], plugin) for plugin in (False, True))

    expected, actual = (
        float(re.search(r"Final estimate: PPL = ([\d.]+)", done.output + done.log)[1])
        for done in (stock, ours)
    )
    assert actual == pytest.approx(expected, abs=1e-3)
    assert ours.nodes()["ran"] >= 30
    assert ours.nodes()["declined"] == 0


def chat(model, plugin):
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    bodies = [{"messages": messages, "temperature": 0, "max_tokens": 24} for messages in chats]
    with served(model, ["-t", 2], plugin) as server, ThreadPoolExecutor(len(bodies)) as pool:
        replies = list(pool.map(partial(server.ask, "/v1/chat/completions"), bodies))
    return [reply["choices"][0]["message"]["content"] for reply in replies], server


def test_the_server_gives_the_same_greedy_answers_to_concurrent_chats(model):
    expected, stock = chat(model, plugin=False)
    answers, ours = chat(model, plugin=True)

    assert answers == expected
    assert "Paris" in answers[0]
    assert len(GREETING.findall(ours.log)) == 1
    assert not GREETING.search(stock.log)
    assert ours.nodes()["ran"] >= 30 * 10  # 30 layers, for each step
    assert ours.nodes()["declined"] == 0
