"""Answer a question on latenta, and compare logits, speed and memory with stock transformers."""

import argparse
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor

import latenta
from latenta.bench.generation import Generation, generate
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
from latenta.models.pretrained import reason_of
from latenta.models.synthetic import Random, v2_lite_model

LAYERS = 3
PROMPT_TOKENS = 3072
ANSWER_TOKENS = 128
QUESTION = "In one sentence, what is an exception?"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    model = parser.add_mutually_exclusive_group().add_argument
    model("--model", help=f"an MLA checkpoint's folder or hub name; by default {sample.SOURCE}")
    model("--synthetic", action="store_true", help="a model with random weights; needs no download")
    prompt = parser.add_mutually_exclusive_group().add_argument
    prompt("--text", type=Path, metavar="FILE", help="by default a part of Python's reference")
    prompt("--prompt", help="a text to continue, in place of a text and a question")
    prompt("--prompt-tokens", type=at_least(1), help="use this many random tokens as the prompt")
    add("--question", help=f"about the text (default: {QUESTION})")
    add_device(parser)
    add_model_options(parser, "float32, or with --model the checkpoint's")
    add("--new-tokens", type=at_least(2), default=24, help="tokens to compare on (default: 24)")


def run(options: argparse.Namespace) -> int:
    need_package("transformers", "the demo")
    _check(options)
    console = open_console()
    introduce_machine(console, options.device)
    model, tokenizer = _load(options, console)
    prompt = _prompt(options, model, tokenizer, console).to(options.device)
    model.to(options.device)
    if options.model:
        with first_run(options.model):
            _continue(model, prompt[:, :2], 1)
    cache = f", with a cache in {options.cache_quant}" if options.cache_quant else ""
    dtype = str(model.dtype).removeprefix("torch.")
    console.print(f"Prompt: {prompt.shape[1]} tokens. Generating greedily in {dtype}{cache}.")
    try:
        latenta.enable(model, cache_quant=options.cache_quant)
        if tokenizer is not None:
            _stream_answer(console, model, tokenizer, prompt)
        console.print(f"Timing {options.new_tokens} tokens with latenta ...")
        ours = generate(model, prompt, options.new_tokens)
    except latenta.UnsupportedError as error:
        raise CommandError(f"--model {options.model}: {error}") from error
    console.print("Timing stock transformers, which is made to take the same tokens ...")
    stock = generate(latenta.disable(model), prompt, options.new_tokens, forced=ours.tokens)
    _print_agreement(console, stock, ours)
    console.print(_table(stock, ours))
    console.print(
        "Most of the gain in tokens/s is the algorithm's: transformers expands the whole cache at "
        "each step. `latenta bench layer` also compares with absorbed attention in PyTorch."
    )
    return 0


def _check(options: argparse.Namespace) -> None:
    for flag in ("model", "prompt", "question"):
        if getattr(options, flag) == "":
            raise CommandError(f"--{flag} must not be empty")
    if options.question and (options.prompt or options.prompt_tokens):
        raise CommandError("--question is about a --text, so it cannot come with a prompt")
    if options.synthetic and (options.question or options.text):
        raise CommandError("--synthetic has random weights, so it takes no --text or --question")


def _load(options: argparse.Namespace, console: Console) -> tuple[Any, Any]:
    name, dtype = options.model, options.dtype or ("auto" if options.model else "float32")
    if name is None and not options.synthetic:
        try:
            name = str(sample_model(console))
            console.print(f"Model: {sample.SOURCE} as deepseek_v3, in {name}", soft_wrap=True)
        except UnreachableError as error:
            console.print(f"The hub cannot be reached, so this runs as with --synthetic: {error}")
    if name is None:
        console.print(
            f"Model: {LAYERS} layers of DeepSeek-V2-Lite's attention shape, with small MLPs. "
            "The weights are random, so the tokens mean nothing."
        )
        return v2_lite_model(LAYERS, getattr(torch, dtype)), None
    model = load_model(name, dtype)
    # Both runs must give one sequence of a fixed length. Fine-tuning often leaves the cache off.
    settings = model.generation_config
    settings.use_cache, settings.num_return_sequences, settings.stop_strings = True, 1, None
    if options.prompt_tokens:
        return model, None
    if (tokenizer := load_tokenizer(name)) is None:
        raise CommandError(f"--model {name} has no tokenizer; --prompt-tokens needs none")
    return model, tokenizer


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
    _continue(model, prompt, ANSWER_TOKENS, streamer)
    console.print()


def _continue(model: Any, prompt: Tensor, count: int, streamer: Any = None) -> None:
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=count,
        do_sample=False,
        num_beams=1,
        streamer=streamer,
    )


def _table(stock: Generation, ours: Generation) -> Table:
    table = Table("", box=box.SIMPLE_HEAD)
    for heading in ("transformers", "latenta", "gain"):
        table.add_column(heading, justify="right")
    for label, show, theirs, mine, lower_is_better in (
        (
            "time to first token",
            "{:.2f} s",
            stock.first_token_seconds,
            ours.first_token_seconds,
            True,
        ),
        ("tokens/s", "{:.1f}", stock.tokens_per_second, ours.tokens_per_second, False),
        (
            "peak memory beyond weights",
            "{:.0f} MiB",
            stock.peak_bytes / 2**20,
            ours.peak_bytes / 2**20,
            True,
        ),
    ):
        gain = theirs / mine if lower_is_better else mine / theirs
        table.add_row(label, show.format(theirs), show.format(mine), f"{gain:.1f}x")
    return table


def _print_agreement(console: Console, stock: Generation, ours: Generation) -> None:
    """Both saw the same tokens, so one near tie that tips does not make all later ones differ."""
    same = int((stock.logits.argmax(1) == ours.logits.argmax(1)).sum())
    expected, got = (each.logits.double().log_softmax(1) for each in (stock, ours))
    divergence = float((expected.exp() * (expected - got)).nansum(1).mean())
    console.print(
        f"\nAgreement: {same} of {len(got)} tokens have the same top choice; "
        f"the KL divergence is {abs(divergence):.1e} a token."
    )
