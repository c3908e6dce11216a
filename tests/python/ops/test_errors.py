"""Bad input is refused by its name, before anything is written."""

from dataclasses import replace

import pytest
import torch

import latenta
from calls import RESULTS, valid_call, written
from latenta import LatentCache, Projection, RMSNorm
from support import INF, NAN, assert_same_bits, every_other

TENSORS = [
    (op, name) for op in RESULTS for name, value in valid_call(op).items() if torch.is_tensor(value)
]
VALUES = [(op, name) for op, name in TENSORS if valid_call(op)[name].is_floating_point()]


pytestmark = pytest.mark.usefixtures("checked_at_once")


def assert_refused(op, error, pattern, **changes):
    arguments = valid_call(op)
    before = written(op, arguments)
    changes = {
        k: change(arguments) if callable(change) else change for k, change in changes.items()
    }
    with pytest.raises(error, match=f"^{op}: .*{pattern}"):
        getattr(latenta, op)(**arguments | changes)
    assert_same_bits(written(op, arguments), before)


@pytest.mark.parametrize("op", RESULTS)
def test_the_valid_call_writes(op, kernels):
    arguments = valid_call(op)
    before = written(op, arguments)
    getattr(latenta, op)(**arguments)
    assert kernels == {op: 1}
    assert not torch.equal(written(op, arguments)[0], before[0])


@pytest.mark.parametrize(("op", "name"), TENSORS)
@pytest.mark.parametrize(
    ("error", "pattern", "spoil"),
    [
        (TypeError, "must be a Tensor, got list", torch.Tensor.tolist),
        (TypeError, "must be .*, got float64", torch.Tensor.double),
        (TypeError, "must be .*, got int16", torch.Tensor.short),
        (ValueError, r"must have shape \[.*\], got \[1, ", lambda x: x[None]),
        (ValueError, r"must have shape \[.*\], got \[\]", lambda x: x.flatten()[0]),
        (ValueError, "must have shape .* axes", lambda x: x[(None,) * 7]),
        (ValueError, "must be on .*, got meta", lambda x: x.to("meta")),
    ],
    ids=["list", "float64", "int16", "rank", "scalar", "high rank", "device"],
)
def test_a_tensor_of_the_wrong_kind(op, name, error, pattern, spoil):
    assert_refused(op, error, f"{name} {pattern}", **{name: lambda given: spoil(given[name])})


@pytest.mark.parametrize(("op", "name"), [x for x in TENSORS if x != ("mrope", "q")])
def test_a_tensor_that_is_one_short(op, name):
    assert_refused(op, ValueError, "must .*, got", **{name: lambda given: given[name][..., :-1]})


@pytest.mark.parametrize(
    ("op", "name"), [x for x in VALUES if x[1] not in ("lse", "query_scale", "sink", "max_logits")]
)
def test_a_last_axis_that_is_not_dense(op, name):
    change = {name: lambda given: every_other(given[name])}
    assert_refused(op, ValueError, f"{name} must have stride 1", **change)


@pytest.mark.parametrize(("op", "name"), VALUES)
def test_a_gradient_is_refused(op, name):
    change = {name: lambda given: given[name].clone().requires_grad_()}
    assert_refused(op, RuntimeError, f"{name} requires a gradient", **change)
    arguments = valid_call(op)
    arguments[name].requires_grad_()
    with torch.no_grad():
        getattr(latenta, op)(**arguments)


@pytest.mark.parametrize(("op", "name"), [(op, name) for op in RESULTS for name in RESULTS[op]])
def test_a_broadcast_result(op, name):
    change = {name: lambda given: given[name][:1].expand_as(given[name])}
    assert_refused(op, ValueError, f"{name} is written, so its elements must not share", **change)


def ints(*values):
    return torch.tensor(values)


def weights(**changes):
    return lambda given: replace(given["weights"], **changes)


def unchecked_weights(**changes):
    """`MLAWeights` would refuse these itself, but a caller of the C++ API can give them."""

    def changed(given):
        vars(given["weights"]).update(changes)
        return given["weights"]

    return changed


PADDED = {
    "k": torch.zeros(2, 2, 7, 8),
    "v": torch.zeros(2, 2, 7, 16),
    "k_rope": torch.zeros(2, 1, 7, 4),
    "cu_seqlens_k": None,
}

BAD_VALUES = [
    (
        "write_cache",
        r"slots\[2\] must be below the cache's 16 slots, got 16",
        {"slots": ints(1, 2, 16)},
    ),
    ("write_cache", "must not share memory with rope", {"rope": lambda x: x["cache"].rope[0, :3]}),
    ("read_cache", r"slots\[1\] .* got 99", {"slots": ints(1, 99, 2)}),
    ("slots_of", r"positions\[2\] .* got 8", {"positions": ints(0, 1, 8)}),
    ("slots_of", r"block_table\[1, 1\] .* got -1", {"block_table": ints([0, 1], [2, -1])}),
    ("slots_of", "page_size must be at least 1, got 0", {"page_size": 0}),
    ("slots_of", "without cu_seqlens", {"cu_seqlens": None}),
    ("mla_preprocess", r"slots\[2\] .* got 16", {"slots": ints(1, 2, 16)}),
    ("mla_preprocess", r"positions\[2\] .* \[0, 8\), got 8", {"positions": ints(1, 2, 8)}),
    ("mla_preprocess", r"positions\[0\] .* got -1", {"positions": ints(-1, 2, 3)}),
    ("mla_preprocess", "got no cos_sin", {"cos_sin": None}),
    ("mla_preprocess", "got no positions", {"positions": None}),
    (
        "mla_preprocess",
        "q_down and weights.q_norm must come together",
        {"weights": weights(q_norm=None)},
    ),
    (
        "mla_preprocess",
        "q_norm must have shape",
        {"weights": weights(q_norm=RMSNorm(torch.ones(5)))},
    ),
    (
        "mla_preprocess",
        "q_down must have shape",
        {"weights": weights(q_down=Projection(torch.ones(12, 5)))},
    ),
    (
        "mla_preprocess",
        "eps must be",
        {"weights": unchecked_weights(kv_norm=RMSNorm(torch.ones(16), eps=-1.0))},
    ),
    (
        "mla_preprocess",
        "latent_scale must be finite",
        {"weights": unchecked_weights(latent_scale=INF)},
    ),
    (
        "mla_preprocess",
        "q_inner is written, .* with hidden",
        {"q_inner": lambda x: x["hidden"][:, :12]},
    ),
    (
        "mla_preprocess",
        "kv_down must have shape .the cache's C.R=36",
        {"cache": LatentCache.allocate(4, 4, latent_dim=32, rope_dim=4, dtype=torch.float32)},
    ),
    ("mla_decode", r"seq_lens\[1\] must be in \[0, 8\].* got 9", {"seq_lens": ints(7, 9)}),
    ("mla_decode", r"seq_lens\[0\] .* got -1", {"seq_lens": ints(-1, 5)}),
    ("mla_decode", r"block_table\[1, 1\] .* got 4", {"block_table": ints([0, 1], [2, 4])}),
    ("mla_decode", r"block_table\[0, 0\] .* got -1", {"block_table": ints([-1, 1], [2, 3])}),
    ("mla_decode", "cu_seqlens_q must start at 0, got 1", {"cu_seqlens_q": ints(1, 2, 3)}),
    ("mla_decode", r"cu_seqlens_q\[2\] must be at least", {"cu_seqlens_q": ints(0, 4, 3)}),
    ("mla_decode", "cu_seqlens_q must end at 3", {"cu_seqlens_q": ints(0, 1, 2)}),
    ("mla_decode", "without cu_seqlens_q", {"cu_seqlens_q": None}),
    ("mla_decode", "scale must be finite", {"scale": NAN}),
    ("mla_decode", "scale must be finite", {"scale": 1e39}),
    ("mla_decode", "out is written, .* with q_latent", {"out": lambda x: x["q_latent"]}),
    ("mla_decode", "lse is written, .* with out", {"lse": lambda x: x["out"][..., 3]}),
    ("varlen_attention", "cu_seqlens_k must end at 12", {"cu_seqlens_k": ints(0, 7, 13)}),
    ("varlen_attention", "got neither", {"cu_seqlens_k": None}),
    ("varlen_attention", "cu_seqlens_k must be absent", {"k_lens": ints(7, 5)}),
    ("varlen_attention", "got only q_rope", {"k_rope": None}),
    ("varlen_attention", "k_rope must have one head", {"k_rope": torch.zeros(12, 3, 4)}),
    (
        "varlen_attention",
        "divides q's 2, got 3",
        {"k": torch.zeros(12, 3, 8), "v": torch.zeros(12, 3, 16)},
    ),
    ("varlen_attention", r"k_lens\[1\] .* got 8", {**PADDED, "k_lens": ints(7, 8)}),
    (
        "varlen_attention",
        r"k_lens\[0\] .* got 7",
        {**PADDED, "k_lens": ints(7, 5), "k_starts": ints(1, 0)},
    ),
    (
        "varlen_attention",
        r"k_starts\[0\] .* got -1",
        {**PADDED, "k_lens": ints(1, 5), "k_starts": ints(-1, 0)},
    ),
    ("mrope", r"add up to 6, .* got \(2, 3, 2\)", {"sections": (2, 3, 2)}),
    ("mrope", r"sections must be counts .* got \(6, 1, -1\)", {"sections": [6, 1, -1]}),
    ("mrope", "sections must be counts", {"sections": (2**63 - 1, 2**63 - 1, 8)}),
    ("mrope", "sections must have 3 entries, got 2", {"sections": (3, 3)}),
    ("mrope", r"sections must be given with positions of shape \[3, T\]", {"sections": None}),
    (
        "mrope",
        "given with interleave_sections",
        {"sections": None, "positions": ints(1, 2, 3), "interleave_sections": True},
    ),
    (
        "mrope",
        r"positions\[2, 1\] .* \[0, 8\), got 8",
        {"positions": ints([0, 0, 0], [0, 0, 0], [0, 8, 0])},
    ),
    ("mrope", r"positions\[2\] .* got -1", {"positions": ints(0, 0, -1)}),
    (
        "mrope",
        r"positions must have shape \[axes=3, T=3\], got \[4, 3\]",
        {"positions": torch.zeros(4, 3).long()},
    ),
    ("mrope", "cos_sin must have an even width of at most 12", {"cos_sin": torch.zeros(8, 14)}),
    ("mrope", "pairing must be one of .'halves', 'adjacent'., got 'none'", {"pairing": "none"}),
    ("mrope", "k is written, .* with q", {"k": lambda x: x["q"]}),
    ("merge_states", "at least one state", {"outs": [], "lses": []}),
    ("merge_states", "lses must hold as many", {"lses": [torch.zeros(3, 2)]}),
    (
        "merge_states",
        r"outs\[1\] must have shape",
        {"outs": [torch.zeros(3, 2, 16), torch.zeros(3, 2, 8)]},
    ),
    (
        "merge_states",
        "a part of outs",
        {"outs": lambda x: [x["outs"][0], x["out"].view(2, 3, 16).transpose(0, 1)]},
    ),
    ("index_scores", r"block_table\[1, 1\] .* got 4", {"block_table": ints([0, 1], [2, 4])}),
    ("index_scores", r"seq_lens\[0\] must be in \[0, 6\], got 7", {"out": torch.zeros(3, 6)}),
    ("index_scores", "cu_seqlens_q must end at 3", {"cu_seqlens_q": ints(0, 1, 2)}),
    (
        "index_scores",
        "key_cache must have no rope",
        {"key_cache": valid_call("mla_decode")["cache"]},
    ),
    ("topk_indices", r"lengths\[1\] must be in \[0, 8\], got -1", {"lengths": ints(8, -1, 5)}),
    ("topk_indices", "k must be at least 0, got -1", {"k": -1}),
    ("sparse_mla", r"indices\[2, 2\] .* 16 slots, got 99", {"counts": None}),
    ("sparse_mla", r"counts\[0\] must be in \[0, 3\], got 4", {"counts": ints(4, 0, 0)}),
    ("sparse_mla", "max_logits is written, .* with lse", {"max_logits": lambda x: x["lse"]}),
    ("bmm_transpose", "out is written, .* with a", {"a": lambda x: x["out"][..., 8:]}),
]

BAD_TYPES = [
    (
        "write_cache",
        "latent must be float32 like the cache, got bfloat16",
        {"latent": torch.zeros(3, 16).bfloat16()},
    ),
    ("mla_decode", "cache must be a LatentCache, got Tensor", {"cache": torch.zeros(4, 4, 20)}),
    ("mla_decode", "scale must be a number, got NoneType", {"scale": None}),
    ("mla_decode", "causal must be a bool, got str", {"causal": "no"}),
    ("mla_decode", "out_dtype must be float32, bfloat16 or float16", {"out_dtype": torch.int8}),
    ("mla_decode", "out must have out_dtype", {"out_dtype": torch.float16}),
    (
        "varlen_attention",
        "k must be float16 like q",
        {"q": lambda x: x["q"].half(), "q_rope": lambda x: x["q_rope"].half()},
    ),
    ("merge_states", r"lses\[0\] must be float32", {"lses": [torch.zeros(3, 2).half()] * 2}),
    ("mrope", "k must be float32 like q", {"k": torch.zeros(3, 1, 12).half()}),
    ("mrope", "sections.0. must be an int", {"sections": (2.0, 3, 1)}),
    ("merge_states", "outs must be a sequence", {"outs": 3}),
    ("bmm_transpose", "b must be float16 like a", {"a": torch.zeros(3, 2, 8).half()}),
    ("bmm_transpose", "b must be float32 like a", {"b": torch.zeros(2, 8, 16).char()}),
]


@pytest.mark.parametrize(("op", "pattern", "changes"), BAD_VALUES)
def test_a_bad_value(op, pattern, changes):
    assert_refused(op, ValueError, pattern, **changes)


@pytest.mark.parametrize(("op", "pattern", "changes"), BAD_TYPES)
def test_a_bad_type(op, pattern, changes):
    assert_refused(op, TypeError, pattern, **changes)


ROWS = torch.zeros(2, 4, 8)


@pytest.mark.parametrize(
    ("error", "pattern", "make"),
    [
        (ValueError, "page_size must be at least 1", lambda: LatentCache.allocate(1, 0)),
        (TypeError, "dtype must be", lambda: LatentCache.allocate(1, 1, dtype=torch.int8)),
        (ValueError, "latent_dim C=512", lambda: LatentCache.from_packed(ROWS)),
        (TypeError, "tensor must be", lambda: LatentCache.from_packed(ROWS.int(), latent_dim=4)),
        (ValueError, "scale must be left out", lambda: LatentCache(ROWS, ROWS, ROWS)),
        (ValueError, "must have shapes", lambda: LatentCache(ROWS, ROWS[:1])),
        (TypeError, "must both be", lambda: LatentCache(ROWS, ROWS.half())),
    ],
)
def test_a_bad_cache(error, pattern, make):
    with pytest.raises(error, match=pattern):
        make()
