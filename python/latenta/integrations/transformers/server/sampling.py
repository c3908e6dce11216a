"""Chooses each request's tokens by its own settings, with its own random numbers.

transformers' continuous batching shares one generator among all requests, samples only if the
checkpoint does, and drops the logits processors that read earlier tokens. So it runs greedily
here, on scores whose largest is the token that the request's sampler has drawn.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor

from latenta.integrations.transformers.batch_settings import processors_of

# Below this temperature, sampling is greedy; dividing by it could overflow.
COLDEST = 1e-5


@dataclass
class Sampling:
    """A request's settings, as they are sent to the model's process."""

    config: GenerationConfig
    seed: int | None = None
    frequency_penalty: float = 0
    presence_penalty: float = 0
    logit_bias: dict[int, float] = field(default_factory=dict)


class Sampler(LogitsProcessor):
    """Takes one sequence's logits, and returns scores whose largest is its next token."""

    def __init__(self, model: Any, sampling: Sampling, prompt: Tensor) -> None:
        config, device = sampling.config, model.device
        self.sampling, self.start = sampling, prompt.shape[1]
        prompt, end = prompt.to(device), self.start + config.max_new_tokens
        self.processors = processors_of(model, config, prompt, max_length=end)
        self.generator = torch.Generator(device)
        if sampling.seed is None:
            self.generator.seed()
        else:
            self.generator.manual_seed(sampling.seed)
        self.biased = torch.tensor([*sampling.logit_bias], dtype=torch.long, device=device)
        self.bias = torch.tensor([*sampling.logit_bias.values()], device=device)
        # An error in a step would end the whole batch, so a bad setting must fail here.
        vocabulary = model.config.get_text_config().vocab_size
        self._adjust(prompt, torch.zeros(1, vocabulary, device=device))

    def _adjust(self, ids: Any, scores: Any) -> Any:
        sampling = self.sampling
        if sampling.logit_bias:
            scores = scores.index_add(1, self.biased, self.bias[None])
        if sampling.frequency_penalty or sampling.presence_penalty:
            counts = torch.bincount(ids[0, self.start :], minlength=scores.shape[1])
            scores = scores - sampling.frequency_penalty * counts
            scores = scores - sampling.presence_penalty * (counts > 0)
        return self.processors(ids, scores)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        scores = self._adjust(input_ids, scores)
        if not self.sampling.config.do_sample:
            return scores
        # The largest ratio of probability to exponential noise is a sample of the distribution.
        return scores.softmax(1) / torch.empty_like(scores).exponential_(generator=self.generator)
