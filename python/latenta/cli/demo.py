"""Answer a question on latenta, and compare logits and speed with stock transformers."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor

import latenta
from latenta.bench.generation import Generation, generate, greedy
from latenta.cli import sample
from latenta.cli.checkpoints import UnreachableError, first_run, load_model, load_tokenizer
from latenta.cli.common import (
    CommandError,
    add_device,
    add_model_options,
    at_least,
    introduce_machine,
    need_package,
    open_console,
)
from latenta.cli.convert import sample_model
from latenta.models.families import is_mla
from latenta.models.pretrained import reason_of
from latenta.models.synthetic import Random, v2_lite_model

SYNTHETIC = "Random weights"
LAYERS = 3
PROMPT_TOKENS = 3072
ANSWER_TOKENS = 128
QUESTION = "In one sentence, what is an exception?"

Load = Callable[[Any], Any]  # Gives a model in a dtype, or with "auto" in its own


class Row(NamedTuple):
    model: str
    way: str
    run: Generation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    model = parser.add_mutually_exclusive_group().add_argument
    model("--model", help=f"a checkpoint's folder or hub name; by default {sample.SOURCE}")
    model("--synthetic", action="store_true", help="a model with random weights; needs no download")
    prompt = parser.add_mutually_exclusive_group().add_argument
    prompt("--text", type=Path, metavar="FILE", help="by default a part of Python's reference")
    prompt("--prompt", help="a text to continue, in place of a text and a question")
    prompt("--prompt-tokens", type=at_least(1), help="use this many random tokens as the prompt")
    add("--question", help=f"about the text (default: {QUESTION})")
    add_device(parser)
    add_model_options(parser, "the checkpoint's")
    add("--new-tokens", type=at_least(2), default=32, help="tokens to compare on (default: 32)")


def run(options: argparse.Namespace) -> int:
    need_package("transformers", "the demo")
    from transformers import logging

    _check(options)
    logging.disable_progress_bar()
    console = open_console()
    introduce_machine(console, options.device)
    name, load, model = _load(options, console)
    tokenizer = _tokenizer(options, name)
    prompt = _prompt(options, model, tokenizer, console).to(options.device)
    if options.model:
        with first_run(options.model):
            greedy(model, prompt[:, :2], 1)
    console.print(f"Prompt: {prompt.shape[1]} tokens. Generating greedily.")
    try:
        rows = _compare(console, options, (name, load, model), tokenizer, prompt)
    except latenta.UnsupportedError as error:
        raise CommandError(f"--model {options.model}: {error}") from error
    console.print(_table(rows))
    console.print(
        "Each gain is over the fastest row of transformers in its column. "
        "The KL divergence is from the first row."
    )
    if _is_sample(name, options):
        console.print(
            "The MLA form has the same weights, rewritten as DeepSeek-V3's architecture. It shows "
            "latenta's MLA kernels on a trained model, and is more work than the original."
        )
    elif any(map(is_mla, model.modules())):
        console.print(
            "Most of the gain in tokens/s is the algorithm's: transformers expands the whole cache "
            "at each step. `latenta bench layer` also compares with absorbed attention in PyTorch."
        )
    return 0


def _is_sample(name: str, options: argparse.Namespace) -> bool:
    return name == sample.SOURCE and not options.model


def _compare(
    console: Console,
    options: argparse.Namespace,
    loaded: tuple[str, Load, Any],
    tokenizer: Any,
    prompt: Tensor,
) -> list[Row]:
    """All runs take the first one's tokens, so a near tie that tips does not change the rest."""
    name, load, model = loaded
    is_sample, label = _is_sample(name, options), Path(name).name
    tokens: list[int] = []

    def timed(title: str, each: Any, settings: dict[str, Any] | None = None) -> Row:
        way = [str(each.dtype).removeprefix("torch.")]
        way += [f"{x} {key.removesuffix('_quant')}" for key, x in (settings or {}).items() if x]
        way.insert(0, "transformers" if settings is None else "latenta")
        console.print(f"Timing {title}: {', '.join(way)} ...")
        each = latenta.disable(each) if settings is None else latenta.enable(each, **settings)
        done = generate(each, prompt, options.new_tokens, tokens or None)
        tokens[:] = done.tokens
        return Row(title, ", ".join(way), done)

    asked = {"cache_quant": options.cache_quant, "linear_quant": options.linear_quant}
    own = asked | {"cache_quant": None} if is_sample else asked
    if tokenizer is not None:
        _stream_answer(console, latenta.enable(model, **own), tokenizer, prompt)
    ours = [timed(label, model, own)]
    if is_sample and options.device == "cpu" and options.linear_quant is None:
        ours.append(timed(label, model, own | {"linear_quant": "int8"}))
    stock = [timed(label, model)]
    # Many processors multiply float32 faster than 16 bits. A user's model may be too large for it.
    if not options.model and model.dtype != torch.float32:
        stock.insert(0, timed(label, load(torch.float32)))
    _print_agreement(console, stock[-1].run, ours[0].run)
    if is_sample:
        converted = partial(_loaded, str(sample_model(console)), options.device)
        ours.append(timed("Its MLA form", converted(torch.float32)))
        ours.append(timed("Its MLA form", converted(model.dtype), asked))
    return stock + ours


def _check(options: argparse.Namespace) -> None:
    for flag in ("model", "prompt", "question"):
        if getattr(options, flag) == "":
            raise CommandError(f"--{flag} must not be empty")
    if options.question and (options.prompt or options.prompt_tokens):
        raise CommandError("--question is about a --text, so it cannot come with a prompt")
    if options.synthetic and (options.question or options.text):
        raise CommandError("--synthetic has random weights, so it takes no --text or --question")


def _loaded(name: str, device: str, dtype: Any) -> Any:
    model = load_model(name, dtype).to(device)
    # All runs must give one sequence of a fixed length. Fine-tuning often leaves the cache off.
    settings = model.generation_config
    settings.use_cache, settings.num_return_sequences, settings.stop_strings = True, 1, None
    return model


def _load(options: argparse.Namespace, console: Console) -> tuple[str, Load, Any]:
    """Returns the model's name, a way to load it in another dtype, and the model."""
    load: Load = partial(_loaded, name := options.model or sample.SOURCE, options.device)
    if not options.synthetic:
        try:
            model = load(options.dtype or "auto")
            console.print(f"Model: {name}", soft_wrap=True)
            return name, load, model
        except UnreachableError as error:
            if options.model:
                raise
            console.print(f"The hub cannot be reached, so this runs as with --synthetic: {error}")
    console.print(
        f"Model: {LAYERS} layers of DeepSeek-V2-Lite's attention shape, with small MLPs. "
        "The weights are random, so the tokens mean nothing."
    )

    def synthetic(dtype: Any) -> Any:
        return v2_lite_model(LAYERS, dtype).to(options.device)

    return SYNTHETIC, synthetic, synthetic(getattr(torch, options.dtype or "float32"))


def _tokenizer(options: argparse.Namespace, name: str) -> Any:
    if options.prompt_tokens or (name == SYNTHETIC and not options.model):
        return None
    if (tokenizer := load_tokenizer(name)) is None:
        raise CommandError(f"--model {name} has no tokenizer; --prompt-tokens needs none")
    return tokenizer


def _prompt(options: argparse.Namespace, model: Any, tokenizer: Any, console: Console) -> Tensor:
    config = model.config.get_text_config()
    if tokenizer is None and options.prompt:
        return torch.tensor([list(options.prompt.encode(errors="replace"))])
    if tokenizer is None:
        shape = (1, options.prompt_tokens or PROMPT_TOKENS)
        return torch.randint(config.vocab_size, shape, generator=Random().generator)
    if options.prompt:
        tokens = tokenizer(options.prompt).input_ids
    else:
        tokens = _question(options, tokenizer, config.max_position_embeddings, console)
    if not tokens or max(tokens) >= config.vocab_size:
        found = "a token that the model lacks" if tokens else "no token"
        raise CommandError(f"--model {options.model}: its tokenizer finds {found} in the prompt")
    return torch.tensor([tokens])


def _question(options: argparse.Namespace, tokenizer: Any, context: int, console: Console) -> Any:
    try:
        text = options.text.read_text("utf-8-sig") if options.text else None
    except UnicodeDecodeError as error:
        raise CommandError(f"--text {options.text} must be UTF-8: {error}") from error
    console.print(f"Text: {options.text or 'Execution model, from the Python Language Reference'}")
    text = sample.reference_text("execmodel") if text is None else text
    tokens = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    if len(tokens) > (room := max(context - 2 * ANSWER_TOKENS, context // 2)):
        console.print(f"Only its first {room} of {len(tokens)} tokens fit this model's context.")
        text = tokenizer.decode(tokens[:room])
    question = options.question or ("What is this text about?" if options.text else QUESTION)
    console.print(f"Question: {question}")
    if tokenizer.chat_template is None:
        return tokenizer(f"{text}\n\nQuestion: {question}\nAnswer:", verbose=False).input_ids
    chat = [{"role": "user", "content": f"{text}\n\n{question}"}]
    try:
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    except Exception as error:  # A template is a program, which may raise anything.
        raise CommandError(
            f"the chat template of {tokenizer.name_or_path} fails: {reason_of(error)}"
        ) from error


def _stream_answer(console: Console, model: Any, tokenizer: Any, prompt: Tensor) -> None:
    from transformers import TextStreamer

    console.print("\nAnswer: ", end="")
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    greedy(model, prompt, ANSWER_TOKENS, streamer=streamer)
    console.print()


def _table(rows: list[Row]) -> Table:
    stock = [row.run for row in rows if row.way.startswith("transformers")]
    least_wait = min(run.first_token_seconds for run in stock)
    best_rate = max(run.tokens_per_second for run in stock)
    table = Table("model", "runs on", box=box.SIMPLE_HEAD)
    for heading in ("first token", "gain", "tokens/s", "gain", "KL"):
        table.add_column(heading, justify="right")
    for model, way, run in rows:
        table.add_row(
            model,
            way,
            f"{run.first_token_seconds:.2f} s",
            f"{least_wait / run.first_token_seconds:.2f}x",
            f"{run.tokens_per_second:.1f}",
            f"{run.tokens_per_second / best_rate:.2f}x",
            f"{_divergence(rows[0].run, run):.0e}",
        )
    return table


def _divergence(stock: Generation, ours: Generation) -> float:
    expected, got = (each.logits.double().log_softmax(1) for each in (stock, ours))
    return abs(float((expected.exp() * (expected - got)).nansum(1).mean()))


def _print_agreement(console: Console, stock: Generation, ours: Generation) -> None:
    same = int((stock.logits.argmax(1) == ours.logits.argmax(1)).sum())
    console.print(
        f"Agreement with transformers: {same} of {len(ours.logits)} tokens have the same top "
        f"choice; the KL divergence is {_divergence(stock, ours):.1e} a token."
    )
