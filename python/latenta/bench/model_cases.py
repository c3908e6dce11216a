"""Whole models under `enable`, beside stock transformers in both of its dtypes."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

import latenta
from latenta.bench.case import Call, Case, Race, Result, Work
from latenta.bench.generation import greedy
from latenta.bench.measure import peak_memory
from latenta.models.synthetic import V2_LITE, Random
from latenta.weights.quantization import to_fp8

STOCK = {"transformers fp32": torch.float32, "transformers bf16": torch.bfloat16}
STEPS = 16

SMOLLM2: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
# The vocabulary is cut down so that the head has the share that it has among 27 layers.
V2_LITE_MOE: dict[str, Any] = {
    "model_type": "deepseek_v2",
    "vocab_size": 8192,
    "hidden_size": V2_LITE.hidden,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 0,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "num_attention_heads": V2_LITE.heads,
    "num_key_value_heads": V2_LITE.heads,
    "q_lora_rank": None,
}


def build(shape: dict[str, Any], dtype: torch.dtype, **keywords: Any) -> Any:
    """The weights repeat a pool of random values, as drawing a billion takes too long."""
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.initialization import no_init_weights

    config = AutoConfig.for_model(**shape, max_position_embeddings=65536, eos_token_id=None)
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, **keywords)
    model.tie_weights()
    pool = Random().normal(3_000_017, std=0.02)
    for i, parameter in enumerate(model.parameters()):
        values = pool.roll(7919 * i)
        for part in parameter.detach().view(-1).split(len(pool)):
            part.copy_(values[: len(part)] if parameter.dim() > 1 else 1)
    return model.eval()


def _tokens(model: Any, *shape: int) -> Tensor:
    return torch.randint(model.config.vocab_size, shape, generator=Random().generator)


def _prefill(length: int, model: Any) -> Call:
    ids = _tokens(model, 1, length)
    return lambda: model(ids, logits_to_keep=1).logits


def _filled_cache(model: Any, length: int) -> Any:
    """It has the model's own keys for a few tokens, many times over."""
    from transformers import DynamicCache

    cache: Any = DynamicCache(config=model.config)
    model(_tokens(model, 1, 32), past_key_values=cache, logits_to_keep=1)
    for layer in cache.layers:
        layer.keys, layer.values = (
            x.repeat(1, 1, length // 32, 1) for x in (layer.keys, layer.values)
        )
    return cache


def _generation(length: int, model: Any) -> Call:
    """`STEPS` tokens by `generate`, so that its own loop is timed too."""
    cache, ids = _filled_cache(model, length), _tokens(model, 1, length + 1)
    options = {"return_dict_in_generate": True, "output_logits": True, "past_key_values": cache}

    def run() -> Tensor:
        first: Tensor = greedy(model, ids, STEPS, **options).logits[0]
        cache.crop(-STEPS)
        return first

    return run


def _step(length: int, model: Any) -> Call:
    """Each call takes another token, and so other experts."""
    cache, tokens = _filled_cache(model, length), cycle(_tokens(model, 64, 1, 1))

    def run() -> Tensor:
        logits: Tensor = model(next(tokens), past_key_values=cache).logits
        cache.crop(-1)
        return logits

    return run


def race(
    shape: dict[str, Any], call_of: Callable[[Any], Call], quant: str | None, work: Work | None
) -> Race:
    ours = latenta.enable(build(shape, torch.bfloat16), linear_quant=quant)
    peers = {name: call_of(build(shape, dtype)) for name, dtype in STOCK.items()}
    return Race(call_of(ours), peers, work, lossy=quant is not None)


def _work_of_step(length: int) -> Work:
    """A token reads its own experts, all other weights but the embedding, and the cache."""
    shape, lite = V2_LITE_MOE, V2_LITE
    row, experts = lite.latent + lite.rope, shape["num_experts_per_tok"] + shape["n_shared_experts"]
    outputs = lite.heads * (lite.nope + lite.rope + lite.value) + row + shape["n_routed_experts"]
    layer = lite.hidden * (outputs + 3 * experts * shape["moe_intermediate_size"])
    layer += lite.latent * lite.heads * (lite.nope + lite.value) + length * row
    values = shape["num_hidden_layers"] * layer + shape["vocab_size"] * lite.hidden
    return Work(2 * values, 2 * values)


def padded_prefill_memory(name: str) -> Result:
    shape = SMOLLM2 | {"num_hidden_layers": 1, "vocab_size": 256}
    model = build(shape, torch.bfloat16, attn_implementation="latenta")

    def extra(length: int) -> float:
        ids, mask = _tokens(model, 1, length), torch.arange(length)[None] >= 100
        return peak_memory(lambda: model(ids, attention_mask=mask, logits_to_keep=1)) / 2**20

    short, long = extra(4000), extra(40000)
    return Result(name, figures={"MiB at 4K": short, "MiB at 40K": long, "x": long / short})


def _save_in_fp8(model: Any, folder: Path) -> None:
    from safetensors.torch import load_file, save_file

    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if "_proj" in key]:
        tensors[key], tensors[f"{key}_scale_inv"], _ = to_fp8(latenta.Projection(tensors[key]))
    save_file({key: x.contiguous() for key, x in tensors.items()}, folder / "fp8.safetensors")
    (folder / "fp8.safetensors").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(config))


# The growth of the peak of resident memory, which counts the pages of mapped files too.
_LOAD_AND_RUN = """
import re, sys, torch, latenta
import transformers.models.deepseek_v2.modeling_deepseek_v2
kib = lambda name: int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
before = kib("VmRSS")
model = latenta.from_pretrained(sys.argv[1])
model.generate(torch.arange(256)[None], max_new_tokens=8)
print(1024 * (kib("VmHWM") - before))
"""


def fp8_memory(name: str) -> Result:
    with TemporaryDirectory() as folder:
        shape = V2_LITE_MOE | {"num_hidden_layers": 8, "n_routed_experts": 32}
        _save_in_fp8(build(shape, torch.bfloat16), Path(folder))
        files = sum(file.stat().st_size for file in Path(folder).iterdir())
        command = [sys.executable, "-c", _LOAD_AND_RUN, folder]
        peak = int(subprocess.run(command, check=True, capture_output=True).stdout)
    return Result(
        name, figures={"MiB of files": files / 2**20, "MiB peak": peak / 2**20, "x": peak / files}
    )


def stream_pause(name: str) -> Result:
    """One request decodes under the server's scheduler while another's prompt arrives."""
    from transformers import ContinuousBatchingConfig, GenerationConfig

    from latenta.integrations.transformers import scheduler

    model = latenta.enable(build(SMOLLM2, torch.bfloat16))
    prompt = _tokens(model, 1, 2048)
    model(prompt[:, :32])
    start = time.perf_counter()
    model(prompt, logits_to_keep=1)
    whole = time.perf_counter() - start
    batching = ContinuousBatchingConfig(
        page_size=64, num_blocks=64, max_batch_tokens=2048, scheduler_type=scheduler.NAME
    )
    settings = GenerationConfig(max_new_tokens=24, do_sample=False, eos_token_id=-1)
    with model.continuous_batching_context_manager(
        settings, continuous_batching_config=batching
    ) as manager:
        stream, times = manager.add_request([1, 2, 3], streaming=True), []
        # `request_id_iter` would spin on the other request's result, and slow the model down.
        for result in (x for x in manager if x.request_id == stream):
            times.append(time.perf_counter())
            if len(times) == 1:
                manager.add_request(prompt[0].tolist(), max_new_tokens=1)
            if result.is_finished():
                break
    pause = max(later - earlier for earlier, later in pairwise(times))
    return Result(name, figures={"s of pause": pause, "s of prefill": whole, "x": pause / whole})


def _case(name: str, *arguments: Any) -> Case:
    return Case(f"whole model {name}", partial(race, *arguments), needs_transformers=True)


def _measured(name: str, measure: Callable[[str], Result]) -> Case:
    name = f"whole model {name}"
    return Case(name, partial(measure, name), needs_transformers=True)


CASES = [
    _case("smollm2 prefill L=1024", SMOLLM2, partial(_prefill, 1024), None, None),
    _case("smollm2 16 tokens L=1024", SMOLLM2, partial(_generation, 1024), None, None),
    _case("smollm2 16 tokens L=1024 int8", SMOLLM2, partial(_generation, 1024), "int8", None),
    _case("v2-lite prefill L=512", V2_LITE_MOE, partial(_prefill, 512), None, None),
    _case("v2-lite decode L=2048", V2_LITE_MOE, partial(_step, 2048), None, _work_of_step(2048)),
    _measured("fp8 checkpoint memory", fp8_memory),
    _measured("padded prefill memory", padded_prefill_memory),
    _measured("pause in a stream", stream_pause),
]
