"""Generates with a real engine: engine.py MODEL PROMPTS_JSON OPTIONS_JSON RESULT_FILE."""

import json
import sys
from collections import Counter
from pathlib import Path

from vllm import LLM, SamplingParams


class Counting:
    """vLLM mixes it into its workers."""

    def start_counting(self):
        from latenta.backends import interface

        self.kernels = Counter()
        interface.on_launch = lambda name: self.kernels.update([name])

    def report(self):
        return sorted({type(x).__name__ for x in self.get_model().modules()}), dict(self.kernels)


def main(model, prompts, options, result):
    settings = {"max_model_len": 512, "kv_cache_memory_bytes": 64 << 20, "enforce_eager": True}
    settings |= {"skip_tokenizer_init": True, "gpu_memory_utilization": 0.1}
    engine = LLM(model, worker_extension_cls="engine.Counting", **settings | json.loads(options))
    engine.collective_rpc("start_counting")
    prompts = json.loads(prompts)
    # Sequences end at different steps, so later prompts join a batch that is decoding.
    sampling = [
        SamplingParams(temperature=0, max_tokens=4 + 3 * i, logprobs=0, detokenize=False)
        for i in range(len(prompts))
    ]
    outputs = engine.generate([{"prompt_token_ids": x} for x in prompts], sampling, use_tqdm=False)
    sequences = [
        {
            "tokens": list(x.outputs[0].token_ids),
            "logprobs": [next(iter(step.values())).logprob for step in x.outputs[0].logprobs],
            "cached": x.num_cached_tokens,
        }
        for x in outputs
    ]
    classes, kernels = engine.collective_rpc("report")[0]
    document = {"sequences": sequences, "classes": classes, "kernels": kernels}
    Path(result).write_text(json.dumps(document))


if __name__ == "__main__":
    main(*sys.argv[1:])
