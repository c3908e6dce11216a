"""Continuous batching: requests join and leave at every step, and share one pool of pages.

    python examples/continuous_batching.py CHECKPOINT "What is a tensor?" "Name three rivers."

Each step packs one token for every request that is decoding, and fills the rest of a token budget
with chunks of prompts. transformers supplies the embeddings, MLPs and norms; attention is
`MLAAttention` over latenta's own pages.
"""

import argparse
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import latenta

PAGE_SIZE = 16


class PagedAttention(torch.nn.Module):
    """Takes the place of a transformers attention module, and keeps that layer's caches."""

    def __init__(self, stock: Any, cos_sin: Tensor, pages: int) -> None:
        super().__init__()
        self.layer = latenta.MLAAttention(latenta.MLAWeights.from_module(stock))
        self.cache, self.key_cache = self.layer.allocate_caches(pages, PAGE_SIZE)
        self.cos_sin = cos_sin
        # What GLM-5's layers return besides; latenta passes a choice of keys on in the batch.
        self.unused = (None, None) if hasattr(stock, "skip_topk") else (None,)

    def forward(self, hidden_states: Tensor, batch: latenta.Batch, **_: Any) -> tuple[Any, ...]:
        out = self.layer(hidden_states[0], self.cos_sin, self.cache, batch, self.key_cache)
        return out[None], *self.unused


class Model:
    def __init__(self, checkpoint: str, dtype: str, pages: int) -> None:
        self.model: Any = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
        config = self.model.config
        self.context = min(config.max_position_embeddings, pages * PAGE_SIZE)
        cos_sin = latenta.rope_table_for(config, self.context)
        for name, module in list(self.model.named_modules()):
            if hasattr(module, "kv_b_proj"):
                self.model.set_submodule(name, PagedAttention(module, cos_sin, pages))
        # transformers builds no mask if it is given one, or one for each type of layer.
        mask = torch.empty(0, 0, 0, 0, dtype=torch.bool)
        self.no_mask = dict.fromkeys(getattr(config, "layer_types", None) or [], mask) or mask
        ends = self.model.generation_config.eos_token_id
        self.end_tokens = ends if isinstance(ends, list) else [ends]

    def next_tokens(self, tokens: list[int], batch: latenta.Batch) -> list[int]:
        """The likeliest token after each sequence of the batch."""
        logits: Tensor = self.model(
            torch.tensor([tokens]),
            attention_mask=self.no_mask,
            position_ids=batch.positions[None],
            logits_to_keep=batch.cu_seqlens_q[1:] - 1,
            use_cache=False,
            batch=batch,  # Reaches every attention module
        ).logits
        return logits[0].argmax(dim=1).tolist()


@dataclass(eq=False)
class Request:
    tokens: list[int]  # The prompt, and then the answer so far
    final_length: int  # Unless an end token comes first


def serve(model: Model, requests: list[Request], page_count: int, token_budget: int) -> None:
    pages = latenta.PageAllocator(page_count, PAGE_SIZE)
    waiting = deque(requests)
    running: list[Request] = []

    def unread(request: Request) -> list[int]:
        return request.tokens[pages.length(request) :]

    while waiting or running:
        # A request joins only if all could grow to their final lengths, so none is ever evicted.
        while (
            waiting
            and sum(pages.pages_for(x.final_length) for x in [*running, waiting[0]]) <= page_count
        ):
            running.append(waiting.popleft())

        step: dict[Request, list[int]] = {}
        budget = token_budget
        for request in sorted(running, key=lambda request: len(unread(request))):
            if budget > 0:
                step[request] = unread(request)[:budget]
                budget -= len(step[request])
        batch = pages.extend({request: len(chunk) for request, chunk in step.items()})
        answers = model.next_tokens([token for chunk in step.values() for token in chunk], batch)
        if not batch.decode_only:
            print(f"new tokens {list(batch.new_tokens)}, {pages.free_pages} pages free")

        for request, answer in zip(step, answers, strict=True):
            if unread(request):
                continue
            request.tokens.append(answer)
            if answer in model.end_tokens or len(request.tokens) == request.final_length:
                pages.free(request)
                running.remove(request)


def encode(tokenizer: Any, prompt: str) -> list[int]:
    if tokenizer.chat_template is None:
        return list(tokenizer(prompt).input_ids)
    chat = [{"role": "user", "content": prompt}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])


def main() -> None:
    parser = argparse.ArgumentParser(description="Answers prompts together, greedily.")
    parser.add_argument("checkpoint", help="an MLA model: a folder or a hub name")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--new-tokens", type=int, default=64, help="at most, for each prompt")
    parser.add_argument("--pages", type=int, default=256, help=f"of {PAGE_SIZE} tokens")
    parser.add_argument("--token-budget", type=int, default=256, help="of a step")
    parser.add_argument("--dtype", default="auto")
    options = parser.parse_args()
    if min(options.new_tokens, options.pages, options.token_budget) < 1:
        parser.error("--new-tokens, --pages and --token-budget must be at least 1")

    tokenizer = AutoTokenizer.from_pretrained(options.checkpoint)
    model = Model(options.checkpoint, options.dtype, options.pages)
    prompts = [encode(tokenizer, prompt) for prompt in options.prompts]
    if not all(0 < len(prompt) < model.context for prompt in prompts):
        parser.error(f"each prompt must have 1 to {model.context - 1} tokens")
    requests = [Request(list(x), min(len(x) + options.new_tokens, model.context)) for x in prompts]
    with torch.no_grad():
        serve(model, requests, options.pages, options.token_budget)
    for text, prompt, request in zip(options.prompts, prompts, requests, strict=True):
        answer = tokenizer.decode(request.tokens[len(prompt) :], skip_special_tokens=True)
        print(f"\n> {text}\n{answer}")


if __name__ == "__main__":
    main()
