"""Times a transformers model's greedy generation."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Generation(NamedTuple):
    tokens: list[int]
    logits: Tensor  # [new tokens, vocabulary]
    first_token_seconds: float
    tokens_per_second: float  # After the first


class _Clock:
    """A streamer that notes when the prompt, and then each token, arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def greedy(model: Any, prompt: Tensor, count: int, **options: Any) -> Any:
    mask = torch.ones_like(prompt)
    return model.generate(
        prompt, attention_mask=mask, max_new_tokens=count, do_sample=False, num_beams=1, **options
    )


def generate(
    model: Any, prompt: Tensor, new_tokens: int, forced: Sequence[int] | None = None
) -> Generation:
    """With `forced`, it takes those tokens whatever its logits say."""
    greedy(model, prompt[:, :32], 2, eos_token_id=None)  # This reads the weights into memory.
    clock = _Clock()

    def force(ids: Tensor, scores: Tensor) -> Tensor:
        if forced is not None:
            scores = scores.clone()  # The logits that are returned must not change.
            scores[0, forced[ids.shape[1] - prompt.shape[1]]] = torch.inf
        return scores

    output = greedy(
        model,
        prompt,
        new_tokens,
        eos_token_id=None,
        streamer=clock,
        logits_processor=[force],
        return_dict_in_generate=True,
        output_logits=True,
    )
    start, first, *_, last = clock.times
    tokens = output.sequences[0, prompt.shape[1] :].tolist()
    rate = (len(tokens) - 1) / (last - first)
    return Generation(tokens, torch.cat(output.logits), first - start, rate)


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
    settings = GenerationConfig(max_new_tokens=count, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(prompts, settings, options, record_timestamps=True).values()
    if errors := [result.error for result in results if result.error]:
        raise RuntimeError(f"generate_batch failed: {errors[0]}")
    times = [result.timestamps for result in results]
    last_to_start, first_end = max(times), min(own[-1] for own in times)
    steps = [moment for moment in last_to_start if moment <= first_end]
    return len(prompts) * (len(steps) - 1) / float(steps[-1] - steps[0])
