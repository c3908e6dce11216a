"""`enable` on a model's other linear layers, its MLPs and its experts."""

import gc
import json
from copy import deepcopy

import pytest
import torch
from plain_models import SHAPE, build_plain
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import prune
from transformers import AutoConfig, AutoModelForCausalLM

import latenta
from latenta.backends.native import NATIVE
from latenta.integrations.transformers.copies import QUANTISED
from latenta.models.synthetic import Random
from latenta.weights.quantization import dequantize, in_form, to_fp8
from models import assert_logits_close, build, build_v4, skip_unless_known, tokens

pytestmark = pytest.mark.usefixtures("no_grad")
IDS = tokens(2, 9)


@pytest.fixture
def mlps(monkeypatch):
    """Gets, for each native call of an MLP, whether it was of experts."""
    calls, native = [], NATIVE["gated_mlp"]

    def noted(resources, call):
        native(resources, call)
        calls.append(call["routing"] is not None)

    monkeypatch.setitem(NATIVE, "gated_mlp", noted)
    return calls


def test_each_mlp_and_each_layer_of_experts_is_one_call(mlps):
    stock = build("deepseek_v3")
    assert_logits_close(latenta.enable(deepcopy(stock))(IDS).logits, stock(IDS).logits)
    assert mlps == [False, True, False]


def test_deepseek_v4_clamps_its_gates(mlps):
    stock = build_v4(["sliding"])
    mlp = stock.model.layers[0].mlp
    mlp.experts.limit = mlp.shared_experts.limit = 0.3
    assert_logits_close(latenta.enable(deepcopy(stock))(IDS).logits, stock(IDS).logits)
    assert sorted(mlps) == [False, True]


def test_without_linear_and_after_disable_they_are_stock(mlps):
    stock = build("deepseek_v3")
    for model in (
        latenta.enable(latenta.enable(deepcopy(stock)), linear=False),
        latenta.disable(latenta.enable(deepcopy(stock), linear_quant="int8")),
    ):
        model(IDS)
        assert not any("forward" in vars(x) for x in model.modules() if isinstance(x, nn.Linear))
    assert not mlps
    assert [*map(vars, model.modules())][1].keys() == [*map(vars, stock.modules())][1].keys()


def test_experts_with_a_gate_of_their_own_take_the_products(kernels, mlps):
    skip_unless_known("gpt_oss")
    config = AutoConfig.for_model("gpt_oss", **SHAPE, num_local_experts=4, num_experts_per_tok=2)
    stock = AutoModelForCausalLM.from_config(config).model.layers[0].mlp
    Random(torch.float32).fill(stock)
    holder, x = build_plain("llama"), Random(torch.float32).normal(1, 9, 56)
    holder.extra = deepcopy(stock)
    assert_logits_close(latenta.enable(holder).extra(x)[0], stock(x)[0])
    assert kernels["project"] >= 4
    assert not mlps


def test_an_mlp_that_differs_by_a_detail_is_not_fused(mlps):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))

    stock = build("youtu")
    for layer in stock.model.layers:
        layer.mlp.__class__ = type("Swapped", (nn.Module,), {"forward": forward})
    assert_logits_close(latenta.enable(deepcopy(stock))(IDS).logits, stock(IDS).logits)
    assert not mlps


def hooked(model):
    model.model.layers[1].mlp.experts.register_forward_hook(lambda _, inputs, out: 2 * out)
    model.model.layers[0].mlp.up_proj.register_forward_pre_hook(lambda _, inputs: 3 * inputs[0])
    prune.l1_unstructured(model.lm_head, "weight", 0.5)
    return model


def with_adapter(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.parametrize(("change", "left"), [(hooked, [False]), (with_adapter, [])])
@pytest.mark.parametrize("is_first", [False, True])
def test_hooks_and_adapters_are_honoured(change, left, is_first, mlps):
    model = build("deepseek_v3")
    model = latenta.enable(change(model)) if is_first else change(latenta.enable(model))
    assert_logits_close(model(IDS).logits, change(build("deepseek_v3"))(IDS).logits)
    assert mlps == left


def test_a_head_is_trained_above_a_frozen_model(mlps):
    stock = build("deepseek_v3").requires_grad_(False)
    stock.lm_head.requires_grad_(True)
    model = latenta.enable(deepcopy(stock))
    with torch.enable_grad():
        for each in (model, stock):
            each(IDS, labels=IDS).loss.backward()
    assert_logits_close(model.lm_head.weight.grad, stock.lm_head.weight.grad)
    assert len(mlps) == 3


def rounded(model, quant, skipped):
    """Gives a model's matrices the values that their 8-bit copies stand for."""
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 and not any(x in name for x in (*skipped, "embed", ".gate.")):
            for matrix in parameter.view(-1, *parameter.shape[-2:]):
                form = in_form("test", name, latenta.Projection(matrix), quant)
                matrix.copy_(dequantize(form, matrix.dtype))
    return model


@pytest.mark.parametrize("quant", ["int8", "fp8"])
@pytest.mark.parametrize("variant", ["deepseek_v3", "llama with biases", "qwen3_moe"])
def test_8_bits_round_the_weights_alone(quant, variant):
    is_mla = variant == "deepseek_v3"
    stock = build(variant, moe_intermediate_size=128) if is_mla else build_plain(variant)
    model = latenta.enable(deepcopy(stock), linear_quant=quant)
    logits = model(IDS).logits
    assert (logits - stock(IDS).logits).abs().max() > 2e-3
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), atol=0, rtol=0)
    assert_logits_close(logits, rounded(stock, quant, ["self_attn"] * is_mla)(IDS).logits)


@pytest.mark.parametrize(
    "edit",
    [lambda x: x.mul_(2), lambda x: x.data.mul_(2), lambda x: setattr(x, "data", 2 * x.data)],
    ids=["in place", "through data", "replaced"],
)
def test_a_copy_follows_its_weight_and_goes_with_disable(edit):
    gc.collect()
    before = len(QUANTISED)
    model, fresh = (latenta.enable(build_plain("llama"), linear_quant="int8") for _ in range(2))
    model(IDS)
    for each in (model, fresh):
        edit(each.model.layers[0].mlp.up_proj.weight)
    assert torch.equal(model(IDS).logits, fresh(IDS).logits)
    for each in (model, fresh):
        latenta.disable(each)
    assert len(QUANTISED) == before


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"linear_quant": "int4"}, "linear_quant must be 'fp8' or 'int8'"),
        ({"linear_quant": "int8", "linear": False}, "linear_quant needs linear=True"),
        ({"linear": 1}, "linear must be"),
    ],
)
def test_bad_keywords_are_named(keywords, error):
    with pytest.raises((TypeError, ValueError), match=error):
        latenta.enable(build_plain("llama"), **keywords)


def test_a_graph_computes_on_the_8_bit_copy_too():
    mlp = latenta.enable(build_plain("llama"), linear_quant="int8").model.layers[0].mlp
    x = Random(torch.float32).normal(3, 48)
    assert torch.equal(torch.compile(mlp, backend="eager")(x), mlp(x))


def save_in_fp8(model, folder):
    """Returns the model with the values that the files hold."""
    model.save_pretrained(folder / "plain")
    tensors, codes = load_file(folder / "plain/model.safetensors"), {}
    for name in [name for name in tensors if "_proj" in name and name.endswith("weight")]:
        form = to_fp8(latenta.Projection(tensors[name]))
        codes |= {name: form.weight, f"{name}_scale_inv": form.scale.contiguous()}
        tensors[name] = dequantize(form, torch.float32)
    save_file(tensors | codes, folder / "model.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config = json.loads((folder / "plain/config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    save_file(tensors, folder / "rounded.safetensors")
    (folder / "rounded.safetensors").replace(folder / "plain/model.safetensors")
    return AutoModelForCausalLM.from_pretrained(folder / "plain")


@pytest.mark.parametrize("variant", ["deepseek_v3", "llama", "qwen3_moe"])
def test_an_fp8_checkpoint_stays_in_fp8(variant, tmp_path):
    make = build if variant == "deepseek_v3" else build_plain
    stock = save_in_fp8(make(variant, moe_intermediate_size=128), tmp_path)
    model = latenta.from_pretrained(tmp_path)
    matrices = [x for name, x in model.named_parameters() if name.endswith(("proj.weight", "proj"))]
    assert {x.dtype for x in matrices} == {torch.float8_e4m3fn}
    assert_logits_close(model(IDS).logits, stock(IDS).logits)
    with torch.enable_grad():
        logits = model(IDS).logits
        with pytest.raises(RuntimeError, match="inference only"):
            logits.sum().backward()
    assert_logits_close(logits, stock(IDS).logits)
    model.save_pretrained(tmp_path / "again")
    assert_logits_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "again")(IDS).logits, stock(IDS).logits
    )
