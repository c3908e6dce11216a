"""Rewrite a Llama-style checkpoint as a deepseek_v3 one that computes the same."""

import argparse
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from torch import Tensor

from latenta._core.arguments import VALUE_DTYPES
from latenta.cli import sample
from latenta.cli.checkpoints import (
    check_weights,
    first_run,
    load_model,
    load_tokenizer,
    loading,
    open_checkpoint,
)
from latenta.cli.common import CommandError, at_least, need_package, open_console
from latenta.cli.staging import staged
from latenta.models.checkpoints import IDLE
from latenta.models.completeness import check_complete
from latenta.models.conversion import check_source, convert
from latenta.models.pretrained import Checkpoint, reason_of
from latenta.models.synthetic import Random

# Of the largest logit. Rounding in float32 leaves a few millionths.
MOST_ERROR = 1e-3

# Other programs read these files, and a tokenizer's `save_pretrained` may leave them out.
_CARRIED_OVER = (
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a folder or a hub name")
    add("out", metavar="OUT", type=Path, help="a new or empty folder")
    add(
        "--nope-pairs",
        type=at_least(0),
        default=0,
        metavar="N",
        help="stop the N slowest rope pairs of each key head, and move them into the latent; "
        "the result is then no longer exact (default: 0)",
    )
    add("--check-tokens", type=at_least(2), default=512, help="to compare both on (default: 512)")


def run(options: argparse.Namespace) -> int:
    need_package("transformers", "conversion")
    write_converted(
        open_console(), options.source, options.out, options.nope_pairs, options.check_tokens
    )
    return 0


def sample_model(console: Console) -> Path:
    """Converts it the first time, and again if the cached files are damaged."""
    from filelock import FileLock

    folder = sample.model_folder()
    if _is_whole(folder):
        return folder
    with FileLock(f"{folder}.lock"):
        if not _is_whole(folder):  # Another process may have made it meanwhile.
            console.print(f"Converting {sample.SOURCE} to MLA, once.")
            if folder.is_dir() and not folder.is_symlink():
                shutil.rmtree(folder)
            folder.unlink(missing_ok=True)
            write_converted(Console(quiet=True), sample.SOURCE, folder, sample.NOPE_PAIRS, 512)
    return folder


def _is_whole(folder: Path) -> bool:
    try:
        check_weights(str(folder))
        return load_tokenizer(str(folder)) is not None
    except CommandError:
        return False


def write_converted(console: Console, name: str, out: Path, nope_pairs: int, tokens: int) -> None:
    out = Path(os.path.realpath(os.path.expanduser(out)))
    with staged(out) as folder:
        checkpoint = open_checkpoint(name)
        source, tokenizer = _load_source(checkpoint, nope_pairs), load_tokenizer(name)
        ids = _sample_tokens(name, source.config, tokenizer, tokens)
        with _writing(out):
            _save_model(source, nope_pairs, folder)
            _save_tokenizer(checkpoint, tokenizer, folder)
        if not torch.equal(
            ids, _sample_tokens(name, source.config, load_tokenizer(str(folder)), tokens)
        ):
            raise CommandError(f"the tokenizer of {name} gives other tokens in a deepseek_v3 model")
        with first_run(name):
            before, expected = _sizes(source), source.float()(ids).logits[0]
        if not expected.isfinite().all():
            raise CommandError(f"{name} gives logits that are not finite, even before conversion")
        del source
        converted = load_model(str(folder), torch.float32)
        logits = converted(ids).logits[0]
        error, largest = float((logits - expected).abs().max()), float(expected.abs().max())
        if not error <= (math.inf if nope_pairs else MOST_ERROR * largest):
            raise CommandError(
                f"{name} has no exact form: logits of up to {largest:.3g} differ by {error:.3g}"
            )

    console.print(f"Wrote {out}", soft_wrap=True)
    if tokenizer is None:
        console.print(f"It has no tokenizer, as {name} has none.", soft_wrap=True)
    kind = "random" if tokenizer is None else "English"
    console.print(
        f"Largest logit error: {error:.1e}, in float32 on {ids.shape[1]} {kind} tokens; "
        f"logits reach {largest:.1f}."
    )
    perplexities = (_perplexity(x, ids[0]) for x in (expected, logits))
    console.print("Perplexity: {:.2f} before, {:.2f} after.".format(*perplexities))
    after = _sizes(converted)
    console.print(
        f"This saves no memory: {before[0]} cached values a token and layer become {after[0]}, "
        f"and {before[1]:.0f}M parameters {after[1]:.0f}M."
    )


def _load_source(checkpoint: Checkpoint, nope_pairs: int) -> Any:
    """In a dtype that holds every stored weight exactly, whatever config.json says."""
    name, stated = checkpoint.name, checkpoint.config.dtype
    try:
        check_source(checkpoint.config, nope_pairs)
    except (TypeError, ValueError) as refusal:
        raise CommandError(str(refusal).removeprefix("convert: ")) from refusal
    with loading(name):
        unused = check_complete(checkpoint)
    for key in sorted(unused):
        if key.startswith(("model.", "layers.")):
            raise CommandError(
                f"{name} holds {key}, which would be lost, as its config.json has no place for it"
            )
    # Old checkpoints hold RoPE's frequencies in float32, which transformers computes anew.
    used = {
        key: x.dtype
        for key, x in checkpoint.tensors.items()
        if key not in unused and not IDLE.fullmatch(key)
    }
    for key, found in used.items():
        if not found.is_floating_point or found.itemsize == 1:
            raise CommandError(
                f"{name} holds {key} in {found}; quantised weights are not supported"
            )
    dtype = reduce(torch.promote_types, used.values())
    is_wide_enough = stated in VALUE_DTYPES and torch.promote_types(dtype, stated) == stated
    return load_model(name, stated if is_wide_enough else dtype)


@contextmanager
def _writing(out: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # safetensors and tokenizers report a full disk by their own errors.
        raise CommandError(f"{out} cannot be written: {reason_of(error)}") from error


def _save_model(source: Any, nope_pairs: int, folder: Path) -> None:
    model = convert(source, nope_pairs)
    # `save_pretrained` refuses settings that load well, such as a temperature without sampling.
    settings, model.generation_config = model.generation_config, type(model.generation_config)()
    model.save_pretrained(folder)
    settings.to_json_file(folder / "generation_config.json")
    for file in folder.iterdir():  # safetensors makes its files private, whatever the umask.
        shutil.copymode(folder / "config.json", file)


def _save_tokenizer(checkpoint: Checkpoint, tokenizer: Any, folder: Path) -> None:
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    for name in _CARRIED_OVER:
        if not (folder / name).exists() and (path := checkpoint.file(name)) is not None:
            shutil.copyfile(path, folder / name)


def _sample_tokens(name: str, config: Any, tokenizer: Any, count: int) -> Tensor:
    count = min(count, config.max_position_embeddings)
    if tokenizer is None:
        return torch.randint(config.vocab_size, (1, count), generator=Random().generator)
    ids = tokenizer(sample.reference_text()[: 16 * count], verbose=False).input_ids[:count]
    if not ids or max(ids) >= config.vocab_size:
        found = "a token that the model lacks" if ids else "no token"
        raise CommandError(f"the tokenizer of {name} finds {found} in an English text")
    return torch.tensor([ids])


def _perplexity(logits: Tensor, ids: Tensor) -> float:
    return float(torch.nn.functional.cross_entropy(logits[:-1], ids[1:]).exp())


def _sizes(model: Any) -> tuple[int, float]:
    """Values cached for a token and layer, and millions of parameters."""
    attention = model.model.layers[0].self_attn
    names = ("kv_a_proj_with_mqa", "k_proj", "v_proj")
    cached = sum(getattr(attention, x).out_features for x in names if hasattr(attention, x))
    return cached, model.num_parameters() / 1e6
