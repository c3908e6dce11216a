"""Serve a model with transformers' OpenAI-compatible server, on latenta."""

import argparse
import ipaddress
import os
import socket
from functools import partial
from importlib.util import find_spec
from typing import Any

from latenta.cli import sample
from latenta.cli.checkpoints import load_config, load_model, load_tokenizer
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
from latenta.models.plain_families import PLAIN_FAMILIES

PAGE_SIZE = 64
PACKAGES = ("transformers", "accelerate", "fastapi", "openai", "uvicorn")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?", help="a folder or a hub name; by default the demo's")
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=at_least(1), default=8000, help="(default: 8000)")
    add(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a further name that requests may give as their Host, such as a proxy's",
    )
    add_device(parser)
    add_model_options(parser, "the checkpoint's")
    add(
        "--cache-tokens",
        type=at_least(PAGE_SIZE),
        default=65536,
        help="the cache's capacity, for all requests together (default: 65536)",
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
    if not names & {*FAMILIES, *ALIASES, *MROPE_FAMILIES, *PLAIN_FAMILIES}:
        raise CommandError(
            f"{model} is a {config.model_type} model, and latenta knows MLA and M-RoPE models, "
            f"and {', '.join(PLAIN_FAMILIES)}"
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
        with socket.create_server((options.host, options.port), family=family) as probe:
            address = probe.getsockname()[0]
    except (OSError, OverflowError) as error:
        raise CommandError(f"--host {options.host} --port {options.port}: {error}") from error
    # An 8-bit cache holds latents, so for that the demo's model is taken in its MLA form.
    model = os.path.expanduser(
        options.model or (sample_model(console) if options.cache_quant else sample.SOURCE)
    )
    config = load_config(model)
    _check_family(model, config)
    if load_tokenizer(model) is None:
        raise CommandError(f"{model} has no tokenizer")
    try:
        from latenta.integrations.transformers.server import Loader, serve
    except ImportError as error:
        raise CommandError(f"serving needs transformers 5.27 or later: {error}") from error
    hosts = None  # Others may know this machine by any name.
    if options.allow_host or ipaddress.ip_address(address).is_loopback:
        hosts = ["localhost", "127.0.0.1", "::1", address, options.host, *options.allow_host]
    load = partial(load_model, model, options.dtype or "auto", options.device == "cpu")
    quants = {"cache_quant": options.cache_quant, "linear_quant": options.linear_quant}
    try:
        serve(
            options.model or sample.SOURCE,
            Loader(model, config, load, options.device, **quants),
            host=options.host,
            port=options.port,
            hosts=hosts,
            cache_tokens=options.cache_tokens,
            page_size=PAGE_SIZE,
        )
    except (ImportError, RuntimeError, ValueError) as error:
        raise CommandError(f"{model} cannot be served: {error}") from error
    return 0
