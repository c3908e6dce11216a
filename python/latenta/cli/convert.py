"""Rewrite a Llama-style checkpoint as a deepseek_v3 one that computes the same."""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from torch import Tensor

from latenta.cli import sample
from latenta.cli.checkpoints import load_config, load_model, load_tokenizer
from latenta.cli.common import CommandError, at_least, need_package, open_console
from latenta.models.conversion import check_source, convert
from latenta.models.synthetic import Random

# Of the largest logit. Rounding in float32 leaves a few millionths.
MOST_ERROR = 1e-3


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
    """Converts it the first time."""
    folder = sample.model_folder()
    if not folder.exists():
        console.print(f"Converting {sample.SOURCE} to MLA, once.")
        write_converted(console, sample.SOURCE, folder, sample.NOPE_PAIRS, 512)
    return folder


def write_converted(console: Console, name: str, out: Path, nope_pairs: int, tokens: int) -> None:
    out = out.resolve()
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise CommandError(f"OUT must be a new or empty folder, got {out}")
    try:
        check_source(load_config(name), nope_pairs)
    except ValueError as refusal:
        raise CommandError(str(refusal).removeprefix("convert: ")) from refusal
    source, tokenizer = load_model(name), load_tokenizer(name)
    ids = _sample_tokens(source.config, tokenizer, tokens)
    out.parent.mkdir(parents=True, exist_ok=True)
    # OUT appears only once it is whole and checked.
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        folder = Path(scratch, "model")
        convert(source, nope_pairs).save_pretrained(folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        before, expected = _sizes(source), source.float()(ids).logits[0]
        del source
        converted = load_model(str(folder), torch.float32)
        logits = converted(ids).logits[0]
        error, largest = float((logits - expected).abs().max()), float(expected.abs().max())
        if not error <= (math.inf if nope_pairs else MOST_ERROR * largest):
            raise CommandError(
                f"{name} has no exact form: logits of up to {largest:.3g} differ by {error:.3g}"
            )
        folder.replace(out)

    console.print(f"Wrote {out}", soft_wrap=True)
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


def _sample_tokens(config: Any, tokenizer: Any, count: int) -> Tensor:
    count = min(count, config.max_position_embeddings)
    if tokenizer is None:
        return torch.randint(config.vocab_size, (1, count), generator=Random().generator)
    ids = tokenizer(sample.reference_text()[: 16 * count], verbose=False).input_ids
    return torch.tensor([ids[:count]])


def _perplexity(logits: Tensor, ids: Tensor) -> float:
    return float(torch.nn.functional.cross_entropy(logits[:-1], ids[1:]).exp())


def _sizes(model: Any) -> tuple[int, float]:
    """Values cached for a token and layer, and millions of parameters."""
    attention = model.model.layers[0].self_attn
    names = ("kv_a_proj_with_mqa", "k_proj", "v_proj")
    cached = sum(getattr(attention, x).out_features for x in names if hasattr(attention, x))
    return cached, model.num_parameters() / 1e6
