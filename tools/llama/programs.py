"""Runs the programs that `make llama` builds, with or without the plug-in."""

import json
import os
import re
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "build/llama-cpp/0.3.38/vendor/llama.cpp"
BIN = ROOT / "build/llama/bin"
PLUGIN = ROOT / "build/llama/libggml-latenta.so"
GREETING = re.compile(r"latenta: attention runs on latenta \S+, with the (\w+) kernels")


@dataclass
class Finished:
    """What a program left behind."""

    output: str = ""
    log: str = ""
    peak_mib: float = 0.0

    def nodes(self, operator: str = "FLASH_ATTN_EXT") -> dict[str, int]:
        """The counts that the plug-in reported for an operator, such as `ran` and `declined`."""
        line = re.search(rf"^latenta: {operator} (.*)", self.log, re.M)
        if line is None:
            raise RuntimeError(f"The plug-in reported nothing for {operator}:\n{self.log[-3000:]}")
        return {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", line[1])}


def environment(plugin: bool, **variables: str) -> dict[str, str]:
    """This process's variables, without those that would change what llama.cpp does."""
    theirs = ("GGML_", "LLAMA_", "LATENTA_GGML_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    ours = {"GGML_BACKEND_PATH": str(PLUGIN), "LATENTA_GGML_REPORT": "1"} if plugin else {}
    return kept | ours | variables


def run(command: Sequence[object], plugin: bool = False, **variables: str) -> Finished:
    """Runs a program to its end, and raises an error with its last words if it fails."""
    words = [str(word) for word in command]
    with TemporaryFile() as output, TemporaryFile() as log:
        env = environment(plugin, **variables)
        process = subprocess.Popen(words, env=env, stdout=output, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        done = Finished(_text(output), _text(log), usage.ru_maxrss / 1024)
    if process.returncode:
        last_words = f"{done.output[-3000:]}\n{done.log[-3000:]}"
        raise RuntimeError(f"{words[0]} ended with {process.returncode}:\n{last_words}")
    return done


def _text(file: Any) -> str:
    file.seek(0)
    return str(file.read().decode(errors="replace"))


@dataclass
class Server(Finished):
    """A llama-server on the loopback address. Its log is filled in when it has stopped."""

    port: int = 0

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        url = f"http://127.0.0.1:{self.port}{path}"
        request = Request(url, data, {"Content-Type": "application/json"})
        with build_opener(ProxyHandler({})).open(request, timeout=1200) as reply:
            return json.load(reply)

    def is_ready(self) -> bool:
        try:
            self.ask("/health")
        except OSError:  # It refuses the connection, and then answers 503 while it loads.
            return False
        return True


@contextmanager
def served(model: Path, flags: Sequence[object], plugin: bool) -> Iterator[Server]:
    """Starts llama-server on a free port, and stops it at the end."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        server = Server(port=probe.getsockname()[1])
    command = [BIN / "llama-server", "-m", model, "--host", "127.0.0.1", "--port", server.port]
    words = [str(word) for word in (*command, *flags)]
    with TemporaryFile() as log:
        process = subprocess.Popen(words, env=environment(plugin), stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 600
            while not server.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"llama-server did not start:\n{_text(log)[-3000:]}")
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
            server.log = _text(log)
