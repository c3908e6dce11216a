"""vLLM's real layers with the plugin. They need none of vLLM's compiled code."""

import logging
from types import SimpleNamespace

import pytest
import torch
import vllm
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding

import latenta
from checkpoints import model_of
from harness import configured, loaded
from latenta.backends.choice import chosen
from latenta.backends.in_python import triton_backend
from latenta.integrations.vllm import register, releases
from latenta.models.synthetic import Random

# Some releases register a class of their own for this model type when they first load one.
SPARSE = model_of("deepseek_v32", torch.float32)

# A prompt alone; a decode beside prompts; decodes beside a prompt's second chunk; decodes.
STEPS = [
    [range(40)],
    [range(40, 41), range(150), range(3)],
    [range(41, 42), range(150, 151), range(3, 170)],
    [range(42, 43), range(151, 152), range(170, 171)],
]


@pytest.fixture(autouse=True)
def switch(monkeypatch):
    monkeypatch.setenv("LATENTA_VLLM", "1")
    return lambda value: monkeypatch.setenv("LATENTA_VLLM", value)


def hidden_states(model):
    random = Random(model.dtype)
    return [random.normal(171, model.config.hidden_size) for _ in range(3)]


@torch.no_grad()
def by_transformers(model, hidden):
    layer, outs = model.model.layers[0].self_attn, []
    hooks = [
        layer.register_forward_pre_hook(
            lambda _, args, named: (args, named | {"hidden_states": hidden[len(outs)][None]}),
            with_kwargs=True,
        ),
        layer.register_forward_hook(lambda _, args, out: outs.append(out[0][0])),
    ]
    for rows in hidden:
        model.model(inputs_embeds=rows[None])
    for hook in hooks:
        hook.remove()
    return outs


def errors(model, runner, steps=STEPS, **options):
    """Of each token, as a share of the largest output."""
    hidden = hidden_states(model)
    exact, found = by_transformers(model, hidden), []
    for spans in steps:
        wanted = torch.cat([x[s.start : s.stop] for x, s in zip(exact, spans, strict=False)])
        got = runner.step(hidden, spans, **options)
        found.append((got - wanted).float().abs().amax(1) / wanted.abs().max())
    return torch.cat(found)


@pytest.mark.parametrize("variant", ["deepseek_v3", "deepseek_v2 lite"])
def test_the_layer_is_ours_and_agrees_with_transformers(variant, tmp_path, kernels):
    model = model_of(variant, torch.float32)
    with loaded(model, tmp_path) as runner:
        assert type(runner.attention.mla_attn).__name__ == "LatentaMLA"
        assert errors(model, runner).max() < 1e-4
    assert kernels["mla_preprocess"] == len(STEPS)
    assert {"mla_decode", "varlen_attention"} <= set(kernels)


def test_decode_alone(switch, tmp_path, kernels):
    switch("decode")
    model = model_of("deepseek_v3", torch.float32)
    with loaded(model, tmp_path) as runner:
        steps = [[range(t, t + 1)] * 2 for t in range(20)]
        assert errors(model, runner, steps).max() < 1e-4
    assert kernels == dict.fromkeys(["write_cache", "mla_decode", "bmm_transpose"], 20)


def test_prefill_alone(switch, tmp_path, kernels, monkeypatch):
    switch("prefill")
    monkeypatch.setattr("vllm.v1.attention.backends.registry._ATTN_OVERRIDES", {})
    model = model_of("deepseek_v3", torch.float32)
    with loaded(model, tmp_path) as runner:
        assert errors(model, runner, [[range(40), range(150)]]).max() < 1e-4
    assert kernels == {"varlen_attention": 1}


def test_prefill_in_triton_and_the_rest_native(tmp_path, kernels, monkeypatch):
    """test_vllm_layers.py turns on the interpreter."""
    pytest.importorskip("triton")
    if not triton_backend().launch.INTERPRETED:
        pytest.skip("needs TRITON_INTERPRET=1")
    launched = []
    launch = triton_backend().attention.launch
    monkeypatch.setattr(
        triton_backend().attention,
        "launch",
        lambda *args, **named: launched.append(named.get("table")) or launch(*args, **named),
    )
    model = model_of("deepseek_v3", torch.float32)
    with chosen("triton-prefill"), loaded(model, tmp_path) as runner:
        assert errors(model, runner).max() < 1e-4
    assert len(launched) >= kernels["varlen_attention"] > 0
    assert kernels["mla_decode"] > 0
    assert not any(launched)  # None had a block table.


@pytest.mark.parametrize("plain_rotations", [True, False])
def test_projections_that_cannot_be_fused_stay_with_vllm(
    tmp_path, kernels, monkeypatch, plain_rotations
):
    from latenta.integrations.vllm import modules

    if not plain_rotations:
        monkeypatch.setattr(modules, "_PLAIN_ROTATIONS", ())
    monkeypatch.setattr(modules, "UnquantizedLinearMethod", None)  # All then count as quantised.
    stage, tables = modules.rotate_and_cache, []
    monkeypatch.setattr(modules, "rotate_and_cache", lambda *x: tables.append(x[2]) or stage(*x))
    model = model_of("deepseek_v3", torch.float32)
    with loaded(model, tmp_path) as runner:
        assert errors(model, runner).max() < 1e-4
    assert [x is not None for x in tables] == [plain_rotations] * len(STEPS)
    assert kernels["write_cache"] == len(STEPS)
    assert "mla_preprocess" not in kernels


@pytest.mark.parametrize(
    ("variant", "backend"), [("deepseek_v3", ""), ("deepseek_v32", ""), ("deepseek_v32", "pytorch")]
)
def test_the_padding_of_a_captured_graph_changes_nothing(tmp_path, variant, backend):
    model = SPARSE if variant == "deepseek_v32" else model_of(variant, torch.float32)
    hidden = hidden_states(model)
    with chosen(backend), loaded(model, tmp_path) as runner:
        runner.step(hidden, [range(40)])
        plain, padded = (runner.step(hidden, [range(40, 41)], padding) for padding in (0, 2))
    assert len(padded) == 3
    torch.testing.assert_close(padded[:1], plain)


def test_a_scale_for_each_query(tmp_path):
    model = model_of("deepseek_v3", torch.float32)
    with loaded(model, tmp_path) as runner:
        model.model.layers[0].self_attn.scaling *= 1.5
        assert errors(model, runner, query_scale=lambda x: torch.full(x.shape, 1.5)).max() < 1e-4


def test_a_sparse_layer(tmp_path, kernels, fp8_indexer_keys):
    model = SPARSE
    with loaded(model, tmp_path) as runner:
        assert errors(model, runner).max() < 1e-4
    assert {"index_scores", "topk_indices", "sparse_mla"} <= set(kernels)


def test_half_a_switch_is_refused_for_a_sparse_model(switch, tmp_path):
    switch("decode")
    with (
        pytest.raises(latenta.UnsupportedError, match="both decode and prefill"),
        loaded(SPARSE, tmp_path),
    ):
        pass


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("shape", [(3, 9), (9,)])
def test_mrope(kernels, interleaved, shape):
    with set_current_vllm_config(configured(VllmConfig)):
        rope = MRotaryEmbedding(
            32, 32, 64, 1e4, True, torch.float32, [6, 5, 5], mrope_interleaved=interleaved
        )
    assert type(rope).__name__ == "LatentaMRotaryEmbedding"
    random = Random(torch.float32)
    positions = torch.randint(64, shape, generator=random.generator)
    q, k = random.normal(9, 6 * 32).split([4 * 32, 2 * 32], 1)
    stock = MRotaryEmbedding.forward_native(rope, positions, q, k)
    torch.testing.assert_close(rope(positions, q, k), stock)
    assert kernels == {"mrope": 1}


def test_vllms_own_class_is_back_once_a_layer_is_built(tmp_path):
    from vllm.model_executor.layers import attention, mla

    with loaded(model_of("deepseek_v3", torch.float32), tmp_path):
        assert mla.MLAAttention is attention.MLAAttention


def test_a_breakable_graph_breaks_at_attention(tmp_path, monkeypatch, kernels):
    from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphCapture

    model, eager = SPARSE, []
    capture = SimpleNamespace(_capturing=True, add_eager=eager.append)
    with loaded(model, tmp_path) as runner:
        monkeypatch.setattr(BreakableCUDAGraphCapture, "current", lambda: capture)
        monkeypatch.setattr("vllm.compilation.breakable_cudagraph.weak_ref_tensor", lambda x: x)
        runner.step(hidden_states(model), [range(40)])
    assert len(eager) == 1
    assert not kernels  # None was captured.


@pytest.mark.parametrize(("latent", "served"), [(512, "fp8_ds_mla"), (128, "auto")])
def test_a_cache_dtype_that_resolves_to_fp8(tmp_path, monkeypatch, latent, served):
    monkeypatch.setattr("vllm.engine.arg_utils.resolve_kv_cache_dtype_string", lambda *_: "fp8")
    model = model_of("deepseek_v3", torch.bfloat16, kv_lora_rank=latent)
    with loaded(model, tmp_path) as runner:
        assert runner.config.cache_config.cache_dtype == served
        assert errors(model, runner).mean() < 0.03


def test_the_log_does_not_deny_what_is_on(tmp_path, caplog, monkeypatch):
    log = logging.getLogger("vllm.platforms.cpu")
    monkeypatch.setattr(log, "info_once", log.info)
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    with loaded(model_of("deepseek_v3", torch.float32), tmp_path, block_size=32) as runner:
        assert runner.config.cache_config.enable_prefix_caching
        assert runner.config.scheduler_config.enable_chunked_prefill
    assert "to be disabled" not in caplog.text
    assert "overriding" not in caplog.text


def test_a_newer_release_is_tried_if_its_interfaces_are_the_same(monkeypatch):
    if releases.release() != releases.NEWEST:
        pytest.skip("the interfaces are those of the newest release")
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    with pytest.warns(UserWarning, match="this is 0.99.0. It is tried"):
        register()
    monkeypatch.setattr(MRotaryEmbedding, "forward_native", lambda self, positions, query: None)
    with pytest.raises(latenta.UnsupportedError, match=r"changed MRotaryEmbedding\.forward_"):
        register()
