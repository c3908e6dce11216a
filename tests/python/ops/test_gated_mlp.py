"""The call behind an enabled model's MLPs and experts."""

import pytest
import torch
from torch.nn.functional import gelu, silu

from latenta import Projection, WeightOnlyInt8Projection
from latenta.models.synthetic import Random
from latenta.ops.mlp import gated_mlp, of_expert
from latenta.weights.quantization import dequantize, to_fp8, to_int8

HIDDEN, INNER, EXPERTS = 150, 70, 5
FORMS = {
    "plain": lambda x: x,
    "fp8": to_fp8,
    "int8": lambda x: WeightOnlyInt8Projection(*to_int8(x)),
}


@pytest.fixture(autouse=True)
def on_a_cpu(backend):
    if backend in ("cuda", "triton"):
        pytest.skip("this call runs only on the CPU")


def experts_of(random, form):
    def stacked(outputs, inputs):
        plain = (
            Projection(random.normal(outputs, inputs, std=inputs**-0.5), random.normal(outputs))
            for _ in range(EXPERTS)
        )
        forms = [FORMS[form](each) for each in plain]
        return type(forms[0])(*map(torch.stack, zip(*forms, strict=True)))

    return {"gate": stacked(INNER, HIDDEN), "up": stacked(INNER, HIDDEN)} | {
        "down": stacked(HIDDEN, INNER),
        "gating": {},
    }


def exact(x, mlp, expert):
    def apply(name, rows):
        projection = of_expert(mlp[name], expert)
        return rows.double() @ dequantize(projection, torch.float64).T + projection.bias

    limit = mlp["gating"].get("limit", torch.inf)
    gate, up = apply("gate", x).clamp(max=limit), apply("up", x).clamp(-limit, limit)
    gate = gelu(gate, approximate="tanh") if mlp["gating"].get("tanh_gelu") else silu(gate)
    return apply("down", gate * up)


def assert_close(out, expected):
    bound = {torch.float32: 2e-5, torch.bfloat16: 2**-7, torch.float16: 2**-10}[out.dtype]
    assert ((out - expected).abs().amax(1) <= bound * expected.abs().amax(1)).all()


@pytest.mark.parametrize("gating", [{}, {"tanh_gelu": True}, {"limit": 0.75}], ids=str)
@pytest.mark.parametrize("tokens", [0, 1, 600])
def test_one_mlp(gating, tokens, dtype, kernels):
    random = Random(dtype)
    experts, x = experts_of(random, "plain") | {"gating": gating}, random.normal(tokens, HIDDEN)
    mlp = {name: of_expert(experts[name], 2) for name in ("gate", "up", "down")}
    assert_close(gated_mlp(x, mlp | {"gating": gating}, HIDDEN), exact(x, experts, 2))
    assert kernels["project"] >= 3 * (tokens > 0)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("tokens", [1, 7, 4200])
def test_experts_that_are_chosen_twice_once_or_never(form, tokens, dtype):
    random = Random(dtype)
    mlp, x = experts_of(random, form), random.normal(tokens, HIDDEN)
    chosen = torch.randint(-1, EXPERTS - 1, (tokens, 3), generator=random.generator)
    weights = random.normal(tokens, 3).abs().masked_fill(chosen < 0, torch.nan)
    out = gated_mlp(x, mlp, HIDDEN, {"experts": chosen, "weights": weights})
    shares = [weights.double().where(chosen == i, 0).sum(1, True) for i in range(EXPERTS)]
    assert_close(out, sum(share * exact(x, mlp, i) for i, share in enumerate(shares)))


def test_an_expert_that_does_not_exist_is_refused():
    random = Random()
    mlp, x = experts_of(random, "plain"), random.normal(1, HIDDEN)
    routing = {"experts": torch.tensor([[EXPERTS]]), "weights": torch.ones(1, 1)}
    with pytest.raises(ValueError, match=r"routing\.experts must be below 5, got 5"):
        gated_mlp(x, mlp, HIDDEN, routing)
    mlp["up"] = mlp["up"]._replace(bias=mlp["up"].bias[:2])
    with pytest.raises(ValueError, match="same experts"):
        gated_mlp(x, mlp, HIDDEN, routing)
