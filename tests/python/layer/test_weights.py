from dataclasses import replace

import pytest
import torch

from latenta import MLAWeights, Projection, UnsupportedError
from latenta.models.synthetic import LayerShape, Random

WEIGHTS = Random(torch.float32).weights(LayerShape(hidden=8, query_rank=None, heads=2, latent=16))
CONFIG = {"model_type": "deepseek_v2", "num_attention_heads": 2}
TENSORS = {
    "layer.q_proj.weight": WEIGHTS.q_up.weight,
    "layer.kv_a_proj_with_mqa.weight": WEIGHTS.kv_down.weight,
    "layer.kv_a_layernorm.weight": WEIGHTS.kv_norm.weight,
    "layer.kv_b_proj.weight": WEIGHTS.kv_up.weight,
    "layer.o_proj.weight": WEIGHTS.out.weight,
    "layer2.o_proj.weight": WEIGHTS.out.weight,
}


@pytest.mark.parametrize(("strength", "scale"), [(0.707, 0.114721), (1, 0.135234), (0, 0.072169)])
def test_yarn_enters_the_softmax_scale(strength, scale):
    config = CONFIG | {"rope_scaling": {"type": "yarn", "factor": 40, "mscale_all_dim": strength}}
    weights = MLAWeights.from_tensors(TENSORS, config, prefix="layer")
    assert weights.scale == pytest.approx(scale, abs=1e-6)
    assert weights.kv_up.weight.data_ptr() == WEIGHTS.kv_up.weight.data_ptr()


@pytest.mark.parametrize(
    ("error", "pattern", "tensors", "config"),
    [
        (
            UnsupportedError,
            "weight_scale_inv",
            {"layer.o_proj.weight_scale_inv": torch.ones(1)},
            {},
        ),
        (UnsupportedError, "model_type 'llama'", {}, {"model_type": "llama"}),
        (
            ValueError,
            "layer.q_a_layernorm.weight', which is missing",
            {"layer.q_a_proj.weight": torch.ones(1)},
            {},
        ),
        (ValueError, "q_up must have shape", {}, {"num_attention_heads": 5}),
        (
            TypeError,
            "out must be float32, bfloat16",
            {"layer.o_proj.weight": WEIGHTS.out.weight.short()},
            {},
        ),
    ],
)
def test_a_checkpoint_that_cannot_be_run_is_refused(error, pattern, tensors, config):
    with pytest.raises(error, match=pattern):
        MLAWeights.from_tensors(TENSORS | tensors, CONFIG | config, prefix="layer.")


@pytest.mark.parametrize(
    ("error", "pattern", "changes"),
    [
        (ValueError, "pairing must be in", {"pairing": "neox"}),
        (ValueError, "out must have shape", {"out": Projection(torch.ones(8, 9))}),
        (
            ValueError,
            "out must have a weight of 2 axes",
            {"out": WEIGHTS.out._replace(bias=torch.ones(3))},
        ),
        (ValueError, "out must be dense", {"out": Projection(torch.ones(16, 512)[::2, ::2])}),
        (ValueError, "out must be on cpu", {"out": Projection(WEIGHTS.out.weight.to("meta"))}),
        (
            ValueError,
            "kv_up must have no bias",
            {"kv_up": WEIGHTS.kv_up._replace(bias=torch.ones(512))},
        ),
        (
            TypeError,
            "out must be torch.float32 like q_up",
            {"out": Projection(WEIGHTS.out.weight.half())},
        ),
        (TypeError, "out must be a Projection", {"out": WEIGHTS.out.weight}),
    ],
)
def test_weights_that_do_not_fit_together_are_refused(error, pattern, changes):
    with pytest.raises(error, match=pattern):
        replace(WEIGHTS, **changes)


def test_a_module_that_only_looks_like_mla_is_refused():
    class DeepseekV3Attention(torch.nn.Module):
        pass

    with pytest.raises(UnsupportedError, match="DeepseekV3Attention is not supported"):
        MLAWeights.from_module(DeepseekV3Attention())
