"""FlashMLA's fused module, and the arguments that came with it."""

import pytest
import torch

import latenta
from latenta import HeadNorm, LatentCache, reference
from latenta.integrations.flash_mla import flash_mla_with_kvcache, interface
from latenta.integrations.flash_mla import fused_norm_rope_attn_rope_cast as fused
from latenta.models.synthetic import Random
from latenta.reference.compressed import turned
from latenta.reference.rope import normed

CHANNELS, HEADS = torch.arange(512), torch.arange(16)[:, None]
Q_PLACES = CHANNELS // 16 * 16 * 16 + 16 * HEADS + CHANNELS % 16
OUT_PLACES = CHANNELS // 32 * 256 + 32 * HEADS[:8] + CHANNELS % 32


def cache_of(rows, name):
    pages = torch.zeros(len(rows) // 4, 4, 1, int(name[:3]), dtype=torch.uint8)
    cache = LatentCache.from_parts(pages[:, :, 0], name)
    latenta.write_cache(rows, rows[:, :0], cache, torch.arange(len(rows)))
    return pages, latenta.read_cache(cache, torch.arange(len(rows))).latent


@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize("step", ["prefill", "decode"])
def test_it_equals_the_steps_that_it_fuses(backend, kernels, step, has_norm):
    random, positions, table = Random(), torch.tensor([5, 0, 2]).int(), latenta.rope_table(6, 64)
    q, sink = random.normal(3, 16, 512, std=2), random.normal(16).float()
    (window, rows), (extra, entries) = (cache_of(random.normal(8, 512), x) for x in ("528", "288"))
    kv, indices = (
        torch.cat([rows, entries]),
        torch.tensor([[0, 7, 9], [3, -1, 15], [1, 1, 8]]).int(),
    )
    permuted = q.new_empty(3, 16 * 512)
    permuted[:, Q_PLACES] = q
    first = (
        has_norm,
        1e-6,
        positions,
        False,
        64,
        table,
        2,
        32,
        True,
        True,
        True,
        permuted.view(q.shape),
    )
    if step == "prefill":
        codes, scales, _, lse = fused.prefill(
            *first, kv[:, None], indices[:, None], 0.04, 512, sink
        )
    else:
        more = extra, indices[:, 2:] - 8
        codes, scales, lse = fused.decode(
            *first, window, indices[:, :2], 0.04, 512, sink, None, *more
        )
    assert kernels["mrope"] == 2

    q = turned(normed(q.double(), HeadNorm() if has_norm else None), table[positions])
    exact = reference.sparse_mla(
        q, q[..., :0], LatentCache.from_packed(kv[None]), indices, scale=0.04, sink=sink
    )
    out = turned(exact.out, table[positions], inverse=True).view(3, 2, 8, 512)
    assert (codes.shape, scales.shape, scales.stride()) == ((3, 2, 4096), (3, 2, 32), (1, 128, 4))
    factors = (scales.contiguous().view(torch.uint8) - 127.0).exp2().repeat_interleave(32, 2)
    torch.testing.assert_close(
        (codes.double() * factors)[..., OUT_PLACES], out, rtol=2**-4, atol=0.03
    )
    assert codes.float().view(-1, 32).abs().amax(1).min() >= 224
    torch.testing.assert_close(lse.double(), exact.lse, rtol=0, atol=0.03)


def test_small_outputs_keep_their_precision():
    values = Random().normal(1, 1, 512, std=1e-6)  # The only key, and so the output of each head
    q, positions = torch.zeros(1, 8, 512).bfloat16(), torch.zeros(1).int()
    first = False, 1e-6, positions, False, 64, latenta.rope_table(1, 64), 1, 32, True, True, True
    codes, scales, *_ = fused.prefill(*first, q, values, positions[:, None, None], 1.0)
    factors = (scales.contiguous().view(torch.uint8) - 127.0).exp2()
    assert (factors == 2.0**-22).all()  # The power of two above 1e-4 / 448
    got = (codes.float() * factors.repeat_interleave(32, 2))[0, 0, OUT_PLACES]
    assert (got - values[0]).norm() < 0.03 * values[0].float().expand(8, -1).norm()


def test_permuted_weights_give_and_take_those_orders():
    random = Random()
    weight, scales = (
        random.normal(16 * 512, 128).to(torch.float8_e4m3fn),
        random.permutation(16 * 512)[:, None],
    )
    for before, after in zip(
        (weight, scales), fused.permute_q_b_proj((weight, scales), 16, 512), strict=True
    ):
        assert torch.equal(after.float()[Q_PLACES.flatten()], before.float())
    weight, powers = (
        weight.view(2, 128, 4096),
        random.permutation(2 * 128 * 128).byte().view(2, 128, 128),
    )
    moved, scales = fused.permute_wv_proj((weight, powers.view(torch.int32)), 8, 512)
    assert scales.stride(1) == 1
    assert torch.equal(moved.float()[..., OUT_PLACES.flatten()], weight.float())
    assert torch.equal(
        scales.contiguous().view(torch.uint8)[..., OUT_PLACES[:, ::32].flatten() // 32], powers
    )


def test_the_seventeenth_argument_is_out_or_batch_invariance(monkeypatch):
    seen, q = [], Random().normal(1, 1, 2, 512)
    monkeypatch.setattr(interface, "sparse_mla", lambda *_, **options: seen.append(options))
    pages, _ = cache_of(q[0, 0].repeat(2, 1), "584")
    first = (
        q,
        pages,
        None,
        None,
        512,
        None,
        None,
        None,
        False,
        False,
        torch.tensor([[[1]]]),
        *[None] * 5,
    )
    out = torch.empty_like(q)
    assert flash_mla_with_kvcache(*first, out)[0] is out
    flash_mla_with_kvcache(*first, True)
    flash_mla_with_kvcache(*first, False)
    flash_mla_with_kvcache(*first, out=out, enable_batch_invariant=True)
    assert [x["batch_invariant"] for x in seen] == [False, True, False, True]
