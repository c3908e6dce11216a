"""Serve a model with transformers' OpenAI-compatible server, on latenta."""

import argparse
import socket
from importlib.util import find_spec
from typing import Any

from latenta.cli.checkpoints import load_config
from latenta.cli.common import (
    CommandError,
    add_device,
    add_model_options,
    at_least,
    introduce_machine,
    open_console,
)
from latenta.cli.convert import sample_model
from latenta.models.families import ALIASES, FAMILIES, home_of
from latenta.models.mrope_families import MROPE_FAMILIES

PAGE_SIZE = 64
PACKAGES = ("transformers", "accelerate", "fastapi", "openai", "uvicorn")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?", help="a folder or a hub name; by default the demo's")
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=at_least(1), default=8000, help="(default: 8000)")
    add_device(parser)
    add_model_options(parser, "the checkpoint's")
    add(
        "--cache-tokens",
        type=at_least(PAGE_SIZE),
        default=65536,
        help="room in the cache, for all requests together (default: 65536)",
    )


def _check_family(model: str, config: Any) -> None:
    text = config.get_text_config()
    names = {config.model_type, home_of(text.model_type)}
    families = [FAMILIES[name] for name in names & FAMILIES.keys()]
    is_hybrid = "linear_attention" in (getattr(text, "layer_types", None) or ())
    if "deepseek_v4" in names or is_hybrid or not all(family.fits_pages for family in families):
        raise CommandError(
            f"{model} is a {config.model_type} model, which has no continuous batching in "
            "transformers on latenta. Call `latenta.enable` and `generate` from Python"
        )
    if not names & {*FAMILIES, *ALIASES, *MROPE_FAMILIES}:
        raise CommandError(
            f"{model} is a {config.model_type} model, and latenta knows MLA and M-RoPE models. "
            "`latenta convert` rewrites a Llama-style one as deepseek_v3"
        )


def run(options: argparse.Namespace) -> int:
    for package in PACKAGES:
        if find_spec(package) is None:
            raise CommandError(
                f'serving needs {package}: pip install ".[serve]" in latenta\'s folder'
            )
    console = open_console()
    introduce_machine(console, options.device)
    try:  # The server would find out only after it has loaded the model.
        family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
        socket.create_server((options.host, options.port), family=family).close()
    except (OSError, OverflowError) as error:
        raise CommandError(f"--host {options.host} --port {options.port}: {error}") from error
    model = options.model or str(sample_model(console))
    config = load_config(model)
    _check_family(model, config)
    try:
        from latenta.integrations.transformers.server import Server
    except ImportError as error:
        raise CommandError(f"serving needs transformers 5.27 or later: {error}") from error
    try:
        Server(
            model,
            options.cache_quant,
            host=options.host,
            port=options.port,
            device=options.device,
            dtype=options.dtype or "auto",
            cb_block_size=PAGE_SIZE,
            cb_num_blocks=-(-options.cache_tokens // PAGE_SIZE),
            cb_max_batch_tokens=min(options.cache_tokens, 2048),
        )
    except (RuntimeError, ValueError) as error:
        raise CommandError(f"{model} cannot be served: {error}") from error
    return 0
