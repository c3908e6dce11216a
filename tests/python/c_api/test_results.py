"""Each function of the C API gives the bits that C++ gives to Python."""

import ctypes
import random
from copy import deepcopy

import pytest
import torch

import latenta
from c_api.binding import FUNCTIONS, TYPES, call, int64s, new, run, tensor
from calls import RESULTS, SHAPE, valid_call
from latenta import LatentCache
from latenta.models.synthetic import CompressedShape, LayerShape, Random
from support import offsets

pytestmark = pytest.mark.usefixtures("same_kernels")

ORDERS = {
    "reverse": lambda count: range(count)[::-1],
    "shuffled": lambda count: random.Random(count).sample(range(count), count),
}


@pytest.fixture(params=["openmp", *ORDERS])
def context(request):
    """The tests that take this are large enough to share their work, which it checks."""
    counts = []

    def execute(user, count, task, task_data):
        counts.append((user, count))
        for index in ORDERS[request.param](count):
            task(task_data, index)

    if request.param == "openmp":
        yield {"threads": 2}
        return
    yield {"threads": 5, "executor": execute, "executor_user": 77}
    assert counts
    assert all(user == 77 and count <= 5 for user, count in counts)


def assert_same_bits(got, expected):
    assert torch.equal(got.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8))


def buffers(*caches):
    views = [(x.latent, x.rope, x.scale) if isinstance(x, LatentCache) else (x,) for x in caches]
    return [y for x in views for y in x if y is not None and y.numel()]


def check_operator(op, arguments, results, context=None):
    in_c, before = deepcopy(arguments), deepcopy(arguments)
    getattr(latenta, op)(**arguments)
    members = dict(in_c)
    if op == "project":
        members |= {"x": in_c["x"][:, None], "out": in_c["out"][:, None]}
    if op == "bmm_transpose_fp8":
        members["b_scale"] = torch.tensor([in_c["b_scale"]])
    if op == "topk_indices":
        del members["k"]
    launched = []
    watch = {"on_launch": lambda user, name: launched.append(name)}
    run(op, (context or {}) | watch, **members)
    assert launched
    got, expected, old = (buffers(*(x[y] for y in results)) for x in (in_c, arguments, before))
    assert not torch.equal(got[0].view(torch.uint8), old[0].view(torch.uint8))
    for pair in zip(got, expected, strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("op", RESULTS)
def test_an_operator(op):
    writes_cache = op in ("write_cache", "mla_preprocess")
    check_operator(op, valid_call(op), RESULTS[op] + ["cache"] * writes_cache)


def test_compress():
    source = Random(torch.float32)
    cache, table = source.paged([4, 2], 2, 8, 0)
    arguments = {
        "values": source.normal(7, 8),
        "gates": source.normal(7, 8),
        "rate": 2,
        "norm": source.head_norm(8),
        "cos_sin": latenta.rope_table(8, 4),
        "seq_lens": torch.tensor([5, 2]),
        "cu_seqlens_q": offsets([5, 2]),
        "state": source.normal(2, 1, 16),
        "state_table": torch.tensor([[0], [1]]),
        "cache": cache,
        "block_table": table,
    }
    check_operator("compress", arguments, ["cache", "state"])


def long_decode():
    source = Random(torch.bfloat16)
    cache, table = source.paged([2200, 700], 64, 128, 16)
    return {
        "q_latent": source.normal(2, 8, 128),
        "q_rope": source.normal(2, 8, 16),
        "cache": cache,
        "block_table": table,
        "seq_lens": torch.tensor([2200, 700]),
        "scale": 0.2,
        "out": source.normal(2, 8, 128),
        "lse": torch.zeros(2, 8),
    }


def test_attention_with_a_window_and_segments_on_any_threads(context):
    arguments = long_decode()
    segment = latenta.Segment(arguments["cache"], torch.tensor([[3, 70], [-1, 9]]))
    arguments |= {"window": 2100, "segments": [segment]}
    check_operator("mla_decode", arguments, ["out", "lse"], context)


def test_the_attention_call_under_the_wrappers(context):
    arguments = long_decode()
    expected = latenta.mla_decode(**deepcopy(arguments)).out
    segment = {name: arguments.pop(name) for name in ("cache", "block_table", "seq_lens")}
    arguments |= {"q": arguments.pop("q_latent"), "lse": None}
    run("attention", context, segments=[segment], **arguments)
    assert_same_bits(arguments["out"], expected)


def test_an_allocator_replaces_the_workspace():
    blocks = []

    def allocate(user, size):
        blocks.append(torch.empty(size, dtype=torch.uint8))
        return blocks[-1].data_ptr()

    check_operator("mla_decode", long_decode(), ["out"], {"allocate": allocate})
    assert len(blocks) == 1


def test_a_cache_from_entries_and_one_of_parts():
    latent, rope = Random().normal(3, 512), Random(seed=1).normal(3, 64)
    slots = torch.tensor([5, 0, 2])
    layout, size = new("entry_layout"), ctypes.c_int64()
    call("entry_layout_bytes", layout, size)
    assert size.value == 656
    entries, theirs = (
        torch.zeros(2, 4, 656, dtype=torch.uint8),
        LatentCache.allocate(2, 4, quant="fp8"),
    )
    latenta.write_cache(latent, rope, theirs, slots)
    expected = (
        torch.empty(0, dtype=torch.uint8).set_(theirs.latent.untyped_storage()).view(2, 4, 656)
    )
    assert expected.any()

    cache = TYPES["latenta_latent_cache"]()
    call("cache_from_entries", tensor(entries), layout, cache)
    run("write_cache", latent=latent, rope=rope, cache=cache, slots=slots)
    assert_same_bits(entries, expected)

    codes, scales, ropes = ({"pitch": 656, "offset": x} for x in (0, 512, 528))
    parts = [
        {"width": 512, "storage": "float8_e4m3", "codes": codes, "groups": 4, "scales": scales},
        {"width": 64, "codes": ropes, "is_rope": True},
    ]
    cache = {"latent": entries.zero_(), "rope": rope.new_empty(2, 4, 0), "parts": parts}
    run("write_cache", latent=latent, rope=rope, cache=cache, slots=slots)
    assert_same_bits(entries, expected)


def test_a_packed_weight(context):
    weight, x = Random().normal(256, 1024), Random(seed=1).normal(2, 1, 1024)
    packed, out = torch.empty_like(weight), torch.empty(2, 1, 256)
    call("pack_weight", tensor(weight), tensor(packed), new("context", context))
    assert_same_bits(packed, weight.view(4, 64, 512, 2).transpose(1, 2).reshape(256, 1024))
    run("project", context, x=x, projection={"weight": packed, "packed": True}, out=out)
    torch.testing.assert_close(out, x.float() @ weight.float().T, atol=1e-3, rtol=1e-4)


def planned(layer, name, *arguments):
    shape, routes, count = new("layer_shape"), (TYPES["latenta_route"] * 4)(), ctypes.c_int64()
    call("layer_shape_of", layer, shape)
    call(name, shape, *arguments, routes, len(routes), count)
    return routes[: count.value]


@pytest.mark.parametrize("in_stages", [False, True])
def test_the_mla_layer(context, in_stages):
    source, cos_sin = Random(torch.float32), latenta.rope_table(64, 16)
    weights = source.weights(LayerShape(256, 64, 4, 128, 16, 32, 32))
    attention, allocator = latenta.MLAAttention(weights), latenta.PageAllocator(8, 16)
    theirs, ours = (LatentCache(torch.zeros(8, 16, 128), torch.zeros(8, 16, 16)) for _ in "ab")
    members = {"attention": weights, "out": weights.out, "scale": weights.scale}
    layer = new("layer", weights=members, cache=ours)

    for tokens in ({"a": 40, "b": 1}, {"a": 1, "b": 1}):
        batch, count = allocator.extend(tokens), sum(tokens.values())
        lengths = int64s(batch.seq_lens.tolist()), int64s([*tokens.values()])
        if count > 2:
            plan = planned(layer, "plan", *lengths, 2, True)
        else:
            plan = planned(layer, "plan_decode", 2, 2, 41)
        assert len(plan) == (2 if count > 2 else 1)
        both = {"layer": layer, "step": new("step", batch, plan=plan, cos_sin=cos_sin)}
        hidden, out = source.normal(count, 256), torch.empty(count, 256)
        if in_stages:
            queries = {"q": torch.empty(count, 4, 32), "q_rope": torch.empty(count, 4, 16)}
            if count == 2:
                queries |= {"q": torch.empty(count, 4, 128), "absorbed": True}
            values = torch.empty(count, 4, 32)
            run("layer_prepare", context, **both, hidden=hidden, queries=queries)
            run("layer_attend", context, **both, queries=queries, values=values)
            run("layer_project_out", context, layer=layer, values=values, out=out)
        else:
            run("layer_run", context, **both, hidden=hidden, out=out)
        assert_same_bits(out, attention(hidden, cos_sin, theirs, batch))
        assert_same_bits(ours.latent, theirs.latent)


def test_the_stage_for_an_engines_own_projections():
    source, cos_sin = Random(torch.float32), latenta.rope_table(8, 4)
    weights = source.weights(SHAPE, pairing="halves")
    theirs, ours = (LatentCache(torch.zeros(2, 4, 16), torch.zeros(2, 4, 4)) for _ in "ab")
    members = {"attention": weights, "out": weights.out, "scale": weights.scale}
    batch = latenta.PageAllocator(2, 4).extend({"a": 5})
    latent, rope = source.normal(5, 16), source.normal(5, 4)
    run(
        "layer_rotate_and_cache",
        layer=new("layer", weights=members, cache=ours),
        step=new("step", batch, cos_sin=cos_sin),
        projected={"latent": latent, "rope": rope},
    )
    latenta.mrope(rope[:, None], None, batch.positions, cos_sin)
    latenta.write_cache(latent, rope, theirs, batch.slots)
    assert_same_bits(ours.latent, theirs.latent)
    # The two kernels fuse different ones of a rotation's two products.
    torch.testing.assert_close(ours.rope, theirs.rope, atol=1e-6, rtol=0)


@pytest.mark.parametrize("in_stages", [False, True])
def test_the_compressed_layer(context, in_stages):
    source, cos_sin = Random(torch.float32), latenta.rope_table(64, 16)
    weights = source.compressed(CompressedShape(256, 64, 4, 64, 16, 2, 32, 8, 2, 32), 4, top_k=3)
    attention = latenta.CompressedAttention(weights)
    allocator = latenta.CompressedAllocator(4, 16, sequences=2, step_tokens=64, window=8)
    theirs, ours = (attention.allocate_caches(allocator) for _ in "ab")
    batch = allocator.extend({"a": 40, "b": 1})
    hidden, out = source.normal(41, 256), torch.empty(41, 256)
    step = new("compressed_step", batch, cos_sin=cos_sin)
    step.selection = selection = tensor(torch.empty(41, 3, dtype=torch.int32))
    both = {"layer": new("compressed_layer", weights=weights, caches=ours), "step": step}
    if in_stages:
        queries = {"q": torch.empty(41, 4, 64), "index_q": torch.empty(41, 2, 32)}
        queries["index_weights"], values = torch.empty(41, 2), torch.empty(41, 4, 64)
        rotation = {"cos_sin": cos_sin, "positions": torch.tensor([*range(40), 0])}
        run("compressed_prepare", context, **both, hidden=hidden, queries=queries)
        run("compressed_attend", context, **both, queries=queries, values=values)
        run("compressed_project_out", context, weights=weights, values=values, out=out, **rotation)
    else:
        run("compressed_run", context, **both, hidden=hidden, out=out)
    assert_same_bits(out, attention(hidden, cos_sin, theirs, batch))
    assert selection.owner[39].min() >= 0


def test_the_queries_of_the_runtime():
    text, features, flag = ctypes.c_char_p(), ctypes.c_char_p(), ctypes.c_bool()
    for name, expected in (
        ("version", latenta.__version__),
        ("compiler", latenta._native.compiler()),
        ("cuda_architectures", latenta._native.cuda_architectures()),
        ("active_isa", latenta.active_isa()),
    ):
        call(name, text)
        assert text.value.decode() == expected
    count = ctypes.c_int32()
    call("isa_count", count)
    assert count.value == len(latenta.instruction_sets())
    for index, expected in enumerate(latenta.instruction_sets()):
        call("isa_at", index, text, features, flag)
        assert (text.value.decode(), features.value.decode(), flag.value) == expected
        call("has_run_on_hardware", text, flag)
        assert flag.value == latenta._native.has_run_on_hardware(expected.name)
    call("select_isa", b"portable")
    call("active_isa", text)
    assert text.value == b"portable"


def test_these_tests_call_every_operator(request):
    operators = {x.removesuffix("_args_init") for x in FUNCTIONS if x.endswith("_args_init")}
    source = request.path.read_text()
    assert {x for x in operators - {*RESULTS} if f'"{x}"' not in source} == set()
