"""Loads checkpoints for the commands, and turns whatever is wrong with one into a short error."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from latenta.cli.common import CommandError


class UnreachableError(CommandError):
    """A checkpoint that is no folder, and that the hub did not give."""


@contextmanager
def loading(what: str, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each library on the way has errors of its own.
        kind = (
            UnreachableError
            if isinstance(error, OSError) and not os.path.exists(name)
            else CommandError
        )
        reason = " ".join(str(error).split()) or type(error).__name__
        raise kind(f"{what} {name} cannot be loaded: {reason}") from error


def load_config(name: str) -> Any:
    from transformers import AutoConfig

    with loading("the configuration of", name):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_model(name: str, dtype: Any = "auto") -> Any:
    """transformers would fill a missing weight with random values, and only warn."""
    import transformers

    config = load_config(name)
    with loading("the model", name):
        stated: Any = getattr(transformers, (config.architectures or [""])[0], None)
        kind: Any = stated or transformers.AutoModelForCausalLM
        model, report = kind.from_pretrained(
            name, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
        )
    for key, found, expected in sorted(report["mismatched_keys"]):
        raise CommandError(
            f"{name} does not fit its config.json: {key} has shape {list(found)}, "
            f"not {list(expected)}"
        )
    for key in sorted(report["missing_keys"]):
        raise CommandError(f"{name} has no weight {key}, which its config.json asks for")
    if not model.can_generate():
        raise CommandError(f"{name} is a {type(model).__name__}, which generates no text")
    return model


def load_tokenizer(name: str) -> Any:
    """None if the checkpoint has none."""
    from transformers import AutoTokenizer
    from transformers.utils.hub import cached_file

    files = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
    with loading("the tokenizer of", name):
        if not any(
            cached_file(name, x, _raise_exceptions_for_missing_entries=False) for x in files
        ):
            return None
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
