"""Each attention function takes every format, every option, and float32 queries."""

from typing import NamedTuple

import pytest
import torch

import latenta
from latenta import AttentionState, BytePlace, LatentCache, RowPart, Segment, reference
from latenta.models.synthetic import Random
from support import INF, NAN, assert_same_bits, assert_state_accurate, in_strips, offsets

pytestmark = pytest.mark.usefixtures("backend")

FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16
PAGES, PAGE, SLOTS = 4, 16, 64
KEY_HEADS, HEADS, WIDTH = 4, 8, 32
LENGTHS, COUNTS = [29, 18], [2, 1]
FUNCTIONS = ["mla_decode", "sparse_mla", "paged_attention", "packed", "padded"]


class Stored(NamedTuple):
    given: torch.Tensor | LatentCache  # A tensor is [slots, Hkv, D], and so is its scale
    scale: torch.Tensor | float | None
    exact: torch.Tensor  # [slots, Hkv, D]


def tensor_of(form, rows):
    if form in ("bf16", "fp16"):
        rows = rows.to({"bf16": BF16, "fp16": torch.float16}[form])
        return Stored(rows, None, rows.double())
    codes = (rows * 24).to(FP8 if form.startswith("fp8") else torch.int8)
    if form == "fp8, one scale":
        return Stored(codes, 1 / 32, codes.double() / 32)
    shape = (rows.shape[1], 1) if form == "fp8, by head" else (*rows.shape[:2], 2)
    scale = 0.03 + 0.02 * torch.rand(shape, generator=torch.Generator().manual_seed(1))
    return Stored(codes, scale, codes.double() * scale.repeat_interleave(WIDTH // shape[-1], -1))


def parts_of(form, width):
    """ggml's q8_0 and q4_0 are of this kind: codes, and a scale for each few of them."""
    storage, size = (
        (torch.int8, width) if form == "int8 parts" else (torch.float4_e2m1fn_x2, width // 2)
    )
    pitch = size + width // 16
    scales = torch.float8_e8m0fnu, BytePlace(0, pitch, size)
    return [RowPart(width, storage, BytePlace(0, pitch), width // 16, *scales)], pitch


CACHES = {
    "plain cache": {},
    "fp16 cache": {"dtype": torch.float16},
    "entries": {"quant": "fp8", "groups": 8},
    "one group": {"quant": "int8", "groups": 1},
    "a group for two heads": {"quant": "int8", "groups": 2},
    "static": {"quant": "fp8", "static_scale": 0.02},
    "nz": {"nz": True},
    "int8 nz": {"quant": "int8", "static_scale": 0.04, "nz": True},
    "int8 parts": None,
    "fp4 parts": None,
}
TENSORS = ["bf16", "fp16", "fp8, one scale", "fp8, by head", "int8, by group"]


def stored(form, random, heads=KEY_HEADS, width=WIDTH):
    rows = random.normal(SLOTS, heads, width).float()
    if form in TENSORS:
        return tensor_of(form, rows)
    if CACHES[form] is None:
        parts, pitch = parts_of(form, heads * width)
        cache = LatentCache.from_parts(torch.zeros(PAGES, PAGE, pitch, dtype=torch.uint8), parts)
    else:
        cache = LatentCache.allocate(
            PAGES, PAGE, latent_dim=heads * width, rope_dim=0, **CACHES[form]
        )
    slots, rows = torch.arange(SLOTS), rows.flatten(1).to(cache.dtype)
    reference.write_cache(rows, rows[:, :0], cache, slots)
    return Stored(cache, None, reference.read_cache(cache, slots).latent.view(SLOTS, heads, width))


class Keys(NamedTuple):
    """Some keys as a segment, and the slots that each of the three tokens has."""

    segment: Segment
    slots: list[torch.Tensor]
    k: torch.Tensor
    v: torch.Tensor


def keys_for(function, k, v=None):
    table, lengths = torch.tensor([[2, 0], [3, 1]]), torch.tensor(LENGTHS)
    places = torch.arange(32)
    names = {"cu_seqlens_q": offsets(COUNTS)}
    if function == "packed":
        lengths = torch.tensor([40, 24])
        names["cu_seqlens_k"] = offsets(lengths.tolist())
        slots = torch.arange(SLOTS).split([40, 24])
    elif function == "padded":
        names |= {"k_lens": lengths, "k_starts": torch.tensor([3, 1])}
        slots = 3 + places, 33 + places
    else:
        names |= {"block_table": table, "seq_lens": lengths}
        slots = table[:, places // PAGE] * PAGE + places % PAGE
    slots = [slots[0][: lengths[0] - 1], slots[0][: lengths[0]], slots[1][: lengths[1]]]
    if function == "sparse_mla":
        indices = (torch.arange(3 * 29).view(3, 29) * 7 % SLOTS).masked_fill_(places[:29] == 20, -1)
        names = {"indices": indices, "counts": torch.tensor([len(x) for x in slots])}
        slots = [row[: len(x)] for row, x in zip(indices, slots, strict=True)]

    def laid_out(x):
        if not torch.is_tensor(x) or function == "packed":
            return x
        if x.dim() == 2:  # A scale for each head
            return x[:, None] if function == "padded" else x
        return (
            x.unflatten(0, (2, -1)).transpose(1, 2)
            if function == "padded"
            else x.unflatten(0, (PAGES, -1))
        )

    for each, tensor, cache in ((k, "k", "cache"), (v, "v", "value_cache")):
        if each is not None:
            names[tensor if torch.is_tensor(each.given) else cache] = laid_out(each.given)
            names[f"{tensor}_scale"] = laid_out(each.scale)
    return Keys(Segment(**names), slots, k.exact, (v or k).exact)


def usual_keys(function, random, form="plain cache"):
    if function.endswith(("mla", "decode")):
        return keys_for(function, stored(form, random, 1))
    return keys_for(function, stored(form, random), stored(form, random))


def attend(ops, q, segment, **options):
    """Calls the function whose own keys are of the segment's kind."""
    own = {name: x for name, x in segment._asdict().items() if x is not None}
    del own["nz"], own["causal"]
    k, v = own.pop("k", None), own.pop("v", None)
    k, v = own.pop("cache", k), own.pop("value_cache", v)
    if v is None:
        function = ops.sparse_mla if "indices" in own else ops.mla_decode
        return function(
            q,
            torch.empty(3, HEADS, 0, dtype=q.dtype if q.itemsize > 1 else BF16),
            k,
            scale=0.7,
            **own,
            **options,
        )
    if "block_table" in own:
        return ops.paged_attention(q, k, v, scale=0.7, **own, **options)
    return ops.varlen_attention(q, k, v, scale=0.7, **{"cu_seqlens_k": None} | own, **options)


def seen_by(token, keys):
    mask, slots = keys.segment, keys.slots[token]
    j = torch.arange(len(slots))
    end = len(slots) if mask.visible is None else min(len(slots), int(mask.visible[token]))
    seen = (slots >= 0) & (j < end) & (j >= end - (mask.window or end))
    if mask.first_visible is not None:
        seen &= j >= mask.first_visible[token]
    if mask.hide is not None:
        place = (token, 0) if mask.indices is not None else divmod(token, 2)
        seen &= ~mask.hide[place][: len(slots)]
    return slots[seen]


def by_formula(q, sets, sink=None):
    """Returns the state and the largest scores. It shares no code with `latenta.reference`."""
    outs, lses, tops = [], [], []
    for token in range(len(q)):
        k, v = (
            torch.cat(
                [x[i][seen_by(token, x)].repeat_interleave(HEADS // x.k.shape[1], 1) for x in sets]
            )
            for i in (2, 3)
        )
        scores = 0.7 * (q[token].double() * k).sum(2)
        total = scores.exp().sum(0) + (0 if sink is None else sink.double().exp())
        outs.append((scores.exp()[..., None] * v).sum(0) / total[:, None].clamp(min=1e-300))
        lses.append(scores.logsumexp(0))
        tops.append(torch.cat([scores, torch.full((1, HEADS), -INF)]).amax(0))
    return AttentionState(torch.stack(outs), torch.stack(lses)), torch.stack(tops)


def check(q, keys, *more, **options):
    exact_q = q.double() * options["q_scale"][..., None] if "q_scale" in options else q
    exact, tops = by_formula(exact_q, [keys, *more], options.get("sink"))
    options["segments"] = [x.segment for x in more]
    found, defined = torch.full((2, 3, HEADS), NAN)
    assert_state_accurate(attend(latenta, q, keys.segment, max_logits=found, **options), exact)
    state = attend(reference, q, keys.segment, max_logits=defined, **options)
    torch.testing.assert_close(state, exact)
    torch.testing.assert_close([found, defined], [tops.float()] * 2, rtol=1e-4, atol=1e-4)


def queries(dtype=torch.float32):
    """They have all 24 bits, and scores of about 4, so rounding them breaks the float32 bound."""
    return Random(dtype, 3).normal(3, HEADS, WIDTH)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_float32_queries_over_every_format(function):
    for form in [*CACHES, *TENSORS * (function in FUNCTIONS[2:])]:
        keys = usual_keys(function, Random(), form)
        assert_state_accurate(
            attend(latenta, queries(), keys.segment), by_formula(queries(), [keys])[0]
        )


def test_rounded_queries_would_break_that_bound():
    keys = usual_keys("paged_attention", Random())
    got = attend(latenta, queries().half().float(), keys.segment)
    with pytest.raises(AssertionError, match="times the allowed error"):
        assert_state_accurate(got, by_formula(queries(), [keys])[0])


@pytest.mark.parametrize("function", FUNCTIONS[2:])
@pytest.mark.parametrize(
    "forms",
    [
        ("fp8, by head", "bf16"),
        ("bf16", "int8 parts"),
        ("fp4 parts", "entries"),
        ("nz", "int8, by group"),
    ],
)
def test_keys_and_values_in_different_formats(function, forms, kernels):
    random = Random()
    check(queries(BF16), keys_for(function, *(stored(form, random) for form in forms)))
    assert kernels == {function if function == "paged_attention" else "varlen_attention": 1}


@pytest.mark.parametrize("rope_heads", [1, KEY_HEADS])
@pytest.mark.parametrize("nz", [False, True])
def test_a_cache_of_keys_holds_their_rope(rope_heads, nz):
    """In the NZ layout, these heads start inside strips."""
    random, slots = Random(), torch.arange(SLOTS)
    k, v = random.normal(2, PAGES, PAGE, KEY_HEADS, 24)
    rope = random.normal(PAGES, PAGE, rope_heads, 16)
    cache = LatentCache.allocate(PAGES, PAGE, latent_dim=96, rope_dim=rope_heads * 16, nz=nz)
    reference.write_cache(k.view(SLOTS, -1), rope.view(SLOTS, -1), cache, slots)
    q, q_rope = random.normal(1, HEADS, 40).split([24, 16], 2)
    rest = v, torch.tensor([[2, 0]]), torch.tensor([29])
    got = latenta.paged_attention(q, cache, *rest, q_rope=q_rope, scale=0.3)
    exact = reference.paged_attention(q, k, *rest, q_rope=q_rope, rope_cache=rope, scale=0.3)
    assert_state_accurate(got, exact, exact.out.abs().amax().expand_as(exact.out))


def test_8_bit_tensors_in_the_nz_layout():
    keys = usual_keys("paged_attention", Random(), "fp8, by head")
    strips = {name: in_strips(getattr(keys.segment, name)) for name in "kv"}
    check(queries(BF16), keys._replace(segment=keys.segment._replace(**strips)))


def masked(keys):
    shape = (2, 2, 40) if keys.segment.indices is None else (3, 1, 29)
    hide = torch.rand(shape, generator=torch.Generator().manual_seed(2)) < 0.3
    bounds = {"visible": torch.tensor([25, 99, 0]), "first_visible": torch.tensor([0, 14, 2])}
    return keys._replace(segment=keys.segment._replace(window=19, hide=hide, **bounds))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_option_at_once(function):
    random, sink = Random(), torch.linspace(2, 9, HEADS)
    own = masked(usual_keys(function, random))
    more = [masked(usual_keys(x, random, "entries")) for x in FUNCTIONS[:2]]
    more += [usual_keys(x, random, "fp8, one scale") for x in FUNCTIONS[2:]]
    codes, q_scale = (queries() * 30).to(torch.int8), torch.linspace(0.02, 0.04, 3 * HEADS)
    check(queries(), own, sink=sink)
    check(codes, own, *more, sink=sink, q_scale=q_scale.view(3, HEADS))


@pytest.mark.parametrize("form", ["plain cache", "int8 parts"])
def test_lists_that_the_cpu_joins_keep_their_own_masks(form):
    random = Random()
    first, second = (usual_keys("sparse_mla", random, form) for _ in range(2))
    check(queries(), first, masked(second))


def test_a_list_of_slots_with_keys_and_values_for_each_head():
    random = Random()
    listed = keys_for("sparse_mla", stored("bf16", random), stored("plain cache", random))
    check(queries(BF16), usual_keys("packed", random, "bf16"), masked(listed))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_lse_may_be_skipped(function):
    own, other = usual_keys(function, Random()), usual_keys("mla_decode", Random())
    for segments in ([], [other.segment]):
        with_lse = attend(latenta, queries(BF16), own.segment, segments=segments)
        without = attend(latenta, queries(BF16), own.segment, segments=segments, lse=False)
        assert without.lse is None
        assert_same_bits([without.out], [with_lse.out])


@pytest.mark.parametrize("function", FUNCTIONS[2:4])
def test_integer_products_over_heads(function):
    random = Random()
    k, v = (stored("one group", random, 1, 128) for _ in range(2))
    keys, q = keys_for(function, k, v), random.normal(3, HEADS, 128) / 4
    got = attend(latenta, q, keys.segment, integer_products=True).out
    exact = by_formula(q, [keys])[0].out
    assert ((got - exact).abs().amax(2) <= 0.06 * exact.abs().amax(2)).all()


def cache_of(width, pages=PAGES):
    return LatentCache.allocate(pages, PAGE, latent_dim=width, rope_dim=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k_scale": None}, "k_scale must be given with a k_cache of float8_e4m3fn"),
        ({"v": torch.zeros(4, 16, 4, 32)}, "v_cache must be bfloat16 like q"),
        ({"v": torch.zeros(4, 16, 4, 32, dtype=BF16)}, "v_scale must be left out with a v_cache"),
        ({"k_scale": torch.ones(4)}, "k_scale must be one number, or have 2 to 4 axes"),
        ({"k_scale": torch.ones(3, 1)}, "k_scale must have 1 or 4 entries along axis 0"),
        ({"v_scale": torch.ones(4, 5)}, "v_scale must have groups that split 32 channels"),
        ({"v_scale": NAN}, "v_scale must be finite"),
        ({"k": cache_of(128)}, "k_scale must be absent beside k_cache"),
        ({"k": cache_of(120), "k_scale": None}, "k_cache must have rows of whole heads"),
        ({"v": cache_of(126), "v_scale": None}, "v_cache must have rows of the keys' 4 heads"),
        ({"v": cache_of(128, 5), "v_scale": None}, "v_cache must have the keys' pages"),
    ],
)
def test_refusals(change, message):
    segment = usual_keys("paged_attention", Random(), "fp8, one scale").segment._replace(**change)
    with pytest.raises((TypeError, ValueError), match=f"^paged_attention: {message}"):
        attend(latenta, queries(BF16), segment)
