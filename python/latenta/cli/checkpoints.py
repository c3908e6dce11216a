"""Loads checkpoints for the commands, and turns whatever is wrong with one into a short error."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from latenta.cli.common import CommandError
from latenta.integrations.transformers.loading import load
from latenta.models.completeness import check_complete
from latenta.models.pretrained import Checkpoint, reason_of

_OP = "latenta"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


class UnreachableError(CommandError):
    """A checkpoint that is no folder, and that the hub did not give."""


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        is_remote = isinstance(error, OSError) and not os.path.exists(os.path.expanduser(name))
        kind = UnreachableError if is_remote else CommandError
        raise kind(str(error).removeprefix(f"{_OP}: ")) from error


def open_checkpoint(name: str) -> Checkpoint:
    """Reads its settings, and none of its weights."""
    from transformers import GenerationConfig

    with loading(name):
        checkpoint = Checkpoint(_OP, name)
        # transformers takes a file that it cannot parse for a missing one, and drops its settings.
        with checkpoint.reading("generation_config.json"):
            if checkpoint.file("generation_config.json") is not None:
                GenerationConfig.from_pretrained(checkpoint.name)
    return checkpoint


def load_config(name: str) -> Any:
    return open_checkpoint(name).config


def check_weights(name: str) -> None:
    """Refuses weights that transformers would load in part, without reading their values."""
    with loading(name):
        check_complete(open_checkpoint(name))


def load_model(name: str, dtype: Any = "auto", keeps_fp8: bool = False) -> Any:
    checkpoint = open_checkpoint(name)
    with loading(name):
        if not (kind := checkpoint.model_class).can_generate():
            raise CommandError(f"{name} is a {kind.__name__}, which generates no text")
        return load(checkpoint, dtype, keeps_fp8)


@contextmanager
def first_run(name: str) -> Iterator[None]:
    """Some settings, such as a number of experts to choose, fail only when the stock model runs."""
    try:
        yield
    except Exception as error:
        raise CommandError(
            f"transformers cannot run {name} with its config.json and generation_config.json: "
            f"{reason_of(error)}"
        ) from error


def load_tokenizer(name: str) -> Any:
    """None if the checkpoint has none."""
    from transformers import AutoTokenizer

    checkpoint = open_checkpoint(name)
    with loading(name), checkpoint.reading("the tokenizer"):
        if any(map(checkpoint.file, _VOCABULARIES)):
            return AutoTokenizer.from_pretrained(checkpoint.name, trust_remote_code=False)
        # transformers would make a tokenizer without words, or guess how the text is split.
        if checkpoint.file("tokenizer_config.json") is not None:
            raise ValueError(
                f"it has none of {', '.join(_VOCABULARIES)}, and latenta runs no checkpoint's "
                "own code"
            )
    return None
