"""vLLM's real layers of DeepSeek-V4 and V4.1 with the plugin."""

import json
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from v4_checkpoints import in_blocks_of_fp8, save_v4, tensors_of, v4, v4_1_config, v4_1_layers
from v4_harness import loaded_v4, loaded_v4_1
from vllm.model_executor.model_loader import get_model

import latenta
from harness import engine_config
from latenta.backends.choice import chosen
from latenta.models.synthetic import Random

MODELS = {dtype: v4(dtype) for dtype in (torch.float32, torch.bfloat16)}
V4_1 = v4_1_config(torch.float32)

# Groups close inside a prompt, across two chunks of one, and at a decoded token.
STEPS = [
    [range(127)],
    [range(127, 128), range(150), range(3)],
    [range(128, 129), range(150, 151), range(3, 270)],
    [range(129, 132), range(151, 152), range(270, 271)],
]


@pytest.fixture(autouse=True)
def _switch(monkeypatch):
    monkeypatch.setenv("LATENTA_VLLM", "1")


def hidden_states(dtype):
    random = Random(dtype)
    return [random.normal(span.stop, 128) for span in STEPS[-1]]


@torch.no_grad()
def by_transformers(model, hidden):
    outs, hooks = [], []
    for layer in model.model.layers:
        hooks += [
            layer.input_layernorm.register_forward_hook(lambda *_: hidden[None]),
            layer.self_attn.register_forward_hook(lambda _, args, out: outs.append(out[0][0])),
        ]
    model.model(torch.zeros(1, len(hidden), dtype=torch.long))
    for hook in hooks:
        hook.remove()
    return torch.stack(outs, 1)


def by_reference(layers, hidden):
    rope, places = MODELS[torch.float32].model.rotary_emb, torch.arange(len(hidden))
    outs, shared, choice = [], None, None
    for weights in layers:
        angles = places[:, None] * (rope.compress_inv_freq if weights.rate else rope.main_inv_freq)
        cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
        queries, keys = latenta.reference.compressed_prepare(hidden, weights, cos_sin)
        if weights.rate:
            shared = keys if weights.compressor else shared
            keys = shared._replace(rows=keys.rows)
        values, choice = latenta.reference.compressed_attend(queries, keys, weights, choice)
        outs.append(latenta.reference.compressed_project_out(values, weights, cos_sin, places))
    return torch.stack(outs, 1)


def errors(runner, exactly, dtype, **options):
    """Of each token and layer, as a share of its largest output."""
    hidden = hidden_states(dtype)
    exact, found = [exactly(x) for x in hidden], []
    for spans in STEPS:
        wanted = torch.cat([x[s.start : s.stop] for x, s in zip(exact, spans, strict=False)])
        got, padding = runner.step(hidden, spans, **options).tensor_split([len(wanted)])
        assert not padding.any()
        found.append((got - wanted).abs().amax(2) / wanted.abs().amax(2))
    return torch.cat(found)


@pytest.mark.parametrize("backend", ["", "pytorch"])
def test_v4_agrees_with_transformers(tmp_path, kernels, backend):
    model = MODELS[torch.float32]
    with chosen(backend), loaded_v4(tmp_path, save_v4(model, tmp_path), torch.float32) as runner:
        found = errors(runner, lambda x: by_transformers(model, x), torch.float32, padding=2)
    assert found.max() < 2e-4
    assert {"compress", "index_scores", "sparse_mla"} <= set(kernels)


@pytest.mark.parametrize(("cache", "width"), [("auto", 584), ("fp8", 584), ("bfloat16", 512)])
def test_v4s_cache_dtypes(tmp_path, cache, width):
    model, tensors = MODELS[torch.float32], save_v4(MODELS[torch.bfloat16], tmp_path)
    with loaded_v4(tmp_path, tensors, torch.bfloat16, kv_cache_dtype=cache) as runner:
        assert runner.layers[1].kv_cache.shape[2] == width
        found = errors(runner, lambda x: by_transformers(model, x.float()), torch.bfloat16)
    assert found.isfinite().all()
    assert found.median(0).values.max() < (0.06 if width == 584 else 0.02)


def fp8_config(block):
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0"}
    return {"quantization_config": scheme | {"fmt": "e4m3", "weight_block_size": [block] * 2}}


def outputs(loading):
    with loading as runner:
        return runner.step(hidden_states(torch.bfloat16), [range(130)]).float()


def test_v4s_fp8_weights_stay_fp8(tmp_path):
    stored, values = in_blocks_of_fp8(save_v4(MODELS[torch.bfloat16], tmp_path), 128)
    plain = outputs(loaded_v4(tmp_path, values, torch.bfloat16))
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fp8_config(128)))
    # vLLM would look for a kernel of its own, which on a CPU needs AMX.
    with (
        mock.patch("vllm.model_executor.layers.quantization.fp8.init_fp8_linear_kernel"),
        loaded_v4(tmp_path, stored, torch.bfloat16) as runner,
    ):
        assert isinstance(runner.layers[0].attention.weights.q_up, latenta.Fp8Projection)
        got = runner.step(hidden_states(torch.bfloat16), [range(130)]).float()
    assert (got - plain).abs().mean() < 0.01 * plain.abs().mean()


def test_v4_1_agrees_with_the_reference(tmp_path, kernels):
    layers = v4_1_layers(torch.float32)
    with loaded_v4_1(tmp_path, V4_1, tensors_of(layers), torch.float32) as runner:
        assert errors(runner, lambda x: by_reference(layers, x), torch.float32).max() < 2e-4
        assert not runner.layers[0].swa_cache_layer.bounded_replay
    assert {"compress", "index_scores", "sparse_mla"} <= set(kernels)


def test_v4_1s_fp8_weights_are_read_exactly(tmp_path, monkeypatch):
    on_a_gpu = import_module("vllm.models.deepseek_v41").DeepseekV4FP8Config
    monkeypatch.setattr("vllm.models.deepseek_v4.DeepseekV4FP8Config", on_a_gpu)
    choice = "vllm.model_executor.layers.quantization.modelopt.select_linear_kernel"
    monkeypatch.setattr(choice, mock.MagicMock())
    stored, values = in_blocks_of_fp8(tensors_of(v4_1_layers(torch.bfloat16)), 32)
    plain = outputs(loaded_v4_1(tmp_path, V4_1, values, torch.bfloat16))
    got = outputs(loaded_v4_1(tmp_path, V4_1 | fp8_config(32), stored, torch.bfloat16))
    assert torch.equal(got, plain)


def test_v4_1s_whole_model_is_refused_on_a_cpu(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(V4_1))
    with (
        engine_config(tmp_path, torch.bfloat16, load_format="dummy") as config,
        pytest.raises(latenta.UnsupportedError, match="the rest of that model only for GPUs"),
    ):
        get_model(vllm_config=config)


def test_a_breakable_graph_breaks_at_v4s_attention(tmp_path, monkeypatch, kernels):
    from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphCapture

    eager, tensors = [], save_v4(MODELS[torch.float32], tmp_path)
    capture = SimpleNamespace(_capturing=True, add_eager=eager.append)
    with loaded_v4(tmp_path, tensors, torch.float32) as runner:
        monkeypatch.setattr(BreakableCUDAGraphCapture, "current", lambda: capture)
        monkeypatch.setattr("vllm.compilation.breakable_cudagraph.weak_ref_tensor", lambda x: x)
        runner.step(hidden_states(torch.float32), [range(40)])
    assert len(eager) == 4
    assert not kernels


@pytest.mark.parametrize("package", ["deepseek_v4", "deepseek_v41"])
@pytest.mark.parametrize(
    ("capability", "own", "is_ours"),
    [
        (80, "FlashMLA", True),
        (89, "FlashMLA", True),
        (90, "FlashMLA", False),
        (80, "Ampere", False),
    ],
)
def test_a_gpu_keeps_vllms_kernels_where_it_has_some(
    monkeypatch, package, capability, own, is_ours
):
    from latenta.integrations.vllm.compressed import models

    model, stock = import_module(f"vllm.models.{package}.nvidia.model"), type(own, (), {})
    gpu = SimpleNamespace(is_cpu=lambda: False, has_device_capability=lambda x: capability >= x)
    monkeypatch.setattr(models, "current_platform", gpu)
    monkeypatch.setattr(model, "_select_dsv4_attn_cls", lambda config: stock)
    models._take.__wrapped__(f"vllm.models.{package}")
    name = model._select_dsv4_attn_cls(None).__name__
    assert name == ("LatentaCompressedAttention" if is_ours else own)


def test_what_v4_lacks_is_refused_by_name(tmp_path, monkeypatch):
    from latenta.integrations.vllm import releases

    tensors = save_v4(MODELS[torch.bfloat16], tmp_path)
    with (
        pytest.raises(latenta.UnsupportedError, match="unquantised or in blocks of fp8"),
        loaded_v4(tmp_path, tensors, torch.bfloat16, quantization="fp8"),
    ):
        pass
    with loaded_v4(tmp_path, tensors, torch.bfloat16) as runner:
        own, config = type(runner.layers[0]), runner.config
        with pytest.raises(latenta.UnsupportedError, match="a draft model's layers"):
            own(config, prefix="model.layers.4.attn")
        config.model_config.hf_config.vision_n_layers = 2
        with pytest.raises(latenta.UnsupportedError, match="V4's images"):
            own(config, prefix="model.layers.0.attn")
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    with pytest.raises(latenta.UnsupportedError, match="DeepSeek-V4 only in vLLM"):
        releases.check_compressed()
