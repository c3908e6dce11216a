"""Starts `latenta serve` on the loopback address."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager

from openai import APIConnectionError, DefaultHttpxClient, OpenAI

# The model runs in a process of the server's, which imports this script again.
SCRIPT = """
import os, sys, time
from functools import partial
from latenta.backends.native import NATIVE
from latenta.cli import main

native = dict(NATIVE)

def noted(op, resources, given):
    native[op](resources, given)
    step = given.get("step", given)
    with open("tokens", "a") as file:
        print(len(step["slots"]), file=file)
    if given.get("lengths") is None and len(step["slots"]) == len(step["seq_lens"]):
        with open(sys.argv[1], "a") as file:
            print(len(step["seq_lens"]), file=file)
        if os.path.exists("slow"):
            time.sleep(0.02)
        if os.path.exists("broken"):
            raise RuntimeError("a planted fault")

NATIVE.update({op: partial(noted, op) for op in ("mla_layer", "plain_layers")})
if __name__ == "__main__":
    sys.exit(main(sys.argv[2:]))
"""


@contextmanager
def served(folder, *arguments):
    """Gives a client. The server runs in `folder`, where it writes its `log`, in `tokens` the
    number of tokens in each step of a layer, and in `calls` that of each decode step. A file named
    `slow` there delays those, and one named `broken` makes them fail."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "server.py").write_text(SCRIPT)
    command = [sys.executable, "server.py", "calls", "serve", *arguments, f"--port={port}"]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    direct = DefaultHttpxClient(trust_env=False)
    client = OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=direct, max_retries=0
    )
    try:
        for _ in range(3000):
            assert server.poll() is None, (folder / "log").read_text()
            try:
                client.models.list()
                break
            except APIConnectionError:
                time.sleep(0.1)
        yield client.with_options(timeout=300)
    finally:
        server.terminate()
        server.wait(60)
