"""Times a transformers model's greedy generation."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latenta.bench.measure import peak_memory


class Generation(NamedTuple):
    tokens: list[int]
    logits: Tensor  # [new tokens, vocabulary]
    first_token_seconds: float
    tokens_per_second: float  # After the first
    peak_bytes: int  # Beyond the weights


class _Clock:
    """A streamer that notes when the prompt, and then each token, arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def generate(
    model: Any, prompt: Tensor, new_tokens: int, forced: Sequence[int] | None = None
) -> Generation:
    """With `forced`, it takes those tokens whatever its logits say."""

    def run(count: int, **options: Any) -> Any:
        if forced is not None:
            options["prefix_allowed_tokens_fn"] = lambda _, ids: [
                forced[len(ids) - prompt.shape[1]]
            ]
        return model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            eos_token_id=None,
            max_new_tokens=count,
            do_sample=False,
            num_beams=1,
            **options,
        )

    # Tracking memory slows a run, so it gets one of its own, which is also the warm-up.
    peak = peak_memory(lambda: run(2), prompt.device)
    clock = _Clock()
    output = run(new_tokens, streamer=clock, return_dict_in_generate=True, output_logits=True)
    start, first, *_, last = clock.times
    tokens = output.sequences[0, prompt.shape[1] :].tolist()
    return Generation(
        tokens, torch.cat(output.logits), first - start, (len(tokens) - 1) / (last - first), peak
    )


def batch_decode_rate(model: Any, prompts: list[list[int]], new_tokens: int) -> float:
    """Tokens/s of `generate_batch`, over the steps in which all requests decode."""
    from transformers import ContinuousBatchingConfig, GenerationConfig

    page, longest = 64, max(map(len, prompts))
    # A request that starts early must still be running when the last has been read.
    count = new_tokens + 2 * len(prompts)
    options = ContinuousBatchingConfig(
        page_size=page,
        num_blocks=2 * len(prompts) * -(-(longest + count) // page),
        max_batch_tokens=longest,
    )
    greedy = GenerationConfig(max_new_tokens=count, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(prompts, greedy, options, record_timestamps=True).values()
    if errors := [result.error for result in results if result.error]:
        raise RuntimeError(f"generate_batch failed: {errors[0]}")
    times = [result.timestamps for result in results]
    last_to_start, first_end = max(times), min(own[-1] for own in times)
    steps = [moment for moment in last_to_start if moment <= first_end]
    return len(prompts) * (len(steps) - 1) / float(steps[-1] - steps[0])
