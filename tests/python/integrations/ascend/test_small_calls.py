import pytest
import torch

import latenta
from latenta import reference
from latenta.bench.measure import peak_memory
from latenta.integrations import ascend
from latenta.models.synthetic import Random
from support import INF, NAN, assert_accurate

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("format_mode", [None, "ND", "NZ"])
def test_batch_matmul_transpose(kernels, format_mode):
    random = Random()
    a, b, c = random.normal(1100, 2, 24), random.normal(2, 24, 48), random.normal(1100, 2, 48)
    stored = torch.stack(b.split(16, 2), 1) if format_mode == "NZ" else b.clone()
    for _ in range(2):
        assert ascend.batch_matmul_transpose(a, stored, c, format_mode, "per_token_symm") is None
        assert_accurate(c, reference.bmm_transpose(a, b))
        b.neg_(), stored.neg_()
    assert kernels == {"bmm_transpose": 2}


@pytest.mark.parametrize("shape", [(1, 300, 1040), (70, 513, 80), (3, 1, 32), (5, 40, 21)], ids=str)
def test_an_nz_weight_is_read_anew_at_each_call(kernels, dtype, shape):
    random, (tokens, depth, outputs) = Random(dtype), shape
    a, b, c = (
        random.normal(tokens, 16, depth),
        random.normal(16, depth, outputs),
        random.normal(tokens, 16, outputs),
    )
    strips = torch.stack(torch.nn.functional.pad(b, (0, -outputs % 16)).split(16, 2), 1)
    for _ in range(2):
        ascend.batch_matmul_transpose(a, strips, c, "NZ")
        assert_accurate(c, reference.bmm_transpose(a, b), reference.bmm_transpose(a.abs(), b.abs()))
        strips.data[1:6] *= 2
        b[1:6] *= 2
    assert kernels == {"bmm_transpose": 2}


def test_an_nz_weight_is_not_copied(backend, set_threads):
    set_threads(1)
    a, b, c = torch.ones(1, 16, 512), torch.ones(16, 16, 512, 16), torch.ones(1, 16, 256)
    assert peak_memory(lambda: ascend.batch_matmul_transpose(a, b, c, "NZ")) < b.nbytes / 8


ORDERS = [
    (None, "default", [0] * 32),
    ([0, 0, 0], None, [0] * 32),
    ([8, 12, 12], "default", [0] * 8 + [1] * 12 + [2] * 12),
    ([8, 8, 8, 8], "default", [i // 8 for i in range(32)]),
    ([12, 10, 10], "interleave", [0, 1, 2] * 10 + [0, 0]),
    ([20, 8, 4], "interleave", [0, 1, 2] * 8 + [0] * 8),
]


@pytest.mark.parametrize(("sections", "cache_mode", "rows"), ORDERS)
@pytest.mark.parametrize("rotary_mode", ["half", "interleave"])
def test_npu_mrope(kernels, sections, cache_mode, rows, rotary_mode):
    random = Random()
    both, table = random.normal(5, 6 * 80), latenta.rope_table(30, 64).bfloat16()
    positions, before = random.permutation(30)[:20].view(4, 5)[: max(rows) + 1], both.clone()
    options = {"mrope_section": sections, "rotary_mode": rotary_mode, "cache_mode": cache_mode}
    got = ascend.npu_mrope(positions.squeeze(0), *both.split(320, 1), table, 80, **options)
    assert torch.equal(both, before)

    places, i = positions[rows].T, torch.arange(32)
    cos, sin = table[places, i].double()[:, None], table[places, i + 32].double()[:, None]
    first, second = (i, i + 32) if rotary_mode == "half" else (2 * i, 2 * i + 1)
    exact = both.double().view(5, 6, 80)
    a, b = exact[..., first], exact[..., second]
    exact[..., first], exact[..., second] = a * cos - b * sin, b * cos + a * sin
    assert_accurate(torch.cat(got, 1), exact.flatten(1))
    assert kernels == {"mrope": 1}


def test_npu_attention_update(kernels, dtype):
    random = Random(dtype)
    outs, lses = list(random.normal(17, 6, 40)), list(random.normal(17, 6).float())
    outs[3][2], lses[3][2] = NAN, INF  # As attention marks a row without keys
    out, lse = ascend.npu_attention_update(lses, outs, 1)
    exact = reference.merge_states([x[None] for x in outs], [x[None] for x in lses])
    assert out.dtype == dtype
    assert_accurate(out, exact.out[0])
    torch.testing.assert_close(lse, exact.lse[0].float())
    assert ascend.npu_attention_update(lses, outs, 0)[1] is None
    assert kernels == {"merge_states": 2}


X, ROWS, PLACES = torch.zeros(2, 3, 16), torch.zeros(2, 32), torch.zeros(3, 2, dtype=torch.int64)


def mrope(positions=PLACES, head_size=32, **options):
    ascend.npu_mrope(positions, ROWS, ROWS, ROWS, head_size, **options)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("format_mode", lambda: ascend.batch_matmul_transpose(X, X, X, "ZN")),
        ("quant_mode", lambda: ascend.batch_matmul_transpose(X, X, X, None, "int4")),
        ("tensor_b", lambda: ascend.batch_matmul_transpose(X, torch.zeros(3, 16, 16), X, "NZ")),
        ("rotary_mode", lambda: mrope(rotary_mode="interleaved")),
        ("head_size", lambda: mrope(head_size=16)),
        ("positions", lambda: mrope()),
        ("positions", lambda: mrope(mrope_section=[4, 4, 4, 4])),
        ("mrope_section", lambda: mrope(mrope_section=[4, 4, 4])),
        ("mrope_section", lambda: mrope(mrope_section=[4, 4, 4, 4], cache_mode="interleave")),
        ("update_type", lambda: ascend.npu_attention_update([ROWS[0]], [ROWS], 2)),
        (r"local_out\[0\]", lambda: ascend.npu_attention_update([ROWS], [ROWS[:, 0]], 1)),
        ("lse and local_out", lambda: ascend.npu_attention_update([], [], 1)),
    ],
)
def test_refusals(name, call):
    with pytest.raises((TypeError, ValueError), match=f"^\\w+: {name} "):
        call()
