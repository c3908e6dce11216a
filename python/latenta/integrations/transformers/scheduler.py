"""Keeps streams flowing while a long prompt is read."""

from typing import Any

from transformers.generation.continuous_batching.requests import RequestStatus
from transformers.generation.continuous_batching.scheduler import SCHEDULER_MAPPING, FIFOScheduler

NAME = "latenta"
PROMPT_STEP = 192  # Tokens of prompts in a step on the CPU, while another request is decoding

# The requests that run outside the batch, between its steps. A process serves one model.
running_alone: set[object] = set()


class ShortSteps(FIFOScheduler):
    """A prompt that delays nobody is read in long steps, which are faster."""

    def schedule_batch(self, token_budget: int, cache_budget: int) -> Any:
        states = self.active_requests.values()
        decoding = sum(state.status == RequestStatus.DECODING for state in states)
        if decoding or running_alone:
            token_budget = min(token_budget, decoding + PROMPT_STEP)
        return super().schedule_batch(token_budget, cache_budget)


SCHEDULER_MAPPING[NAME] = ShortSteps
