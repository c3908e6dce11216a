"""What the host side asks of CUDA, as the emulated runtime sees it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import latenta
from calls import RESULTS, valid_call
from gpus import emulator, needs_emulation
from latenta import LatentCache, reference
from latenta.backends import choice, native
from latenta.models.synthetic import LayerShape, Random
from latenta.weights.quantization import dequantize, to_fp8, to_int8, to_static_int8
from support import assert_accurate, offsets

pytestmark = [needs_emulation, pytest.mark.usefixtures("gpu")]


def counted(name, call):
    before = getattr(emulator.settings.statistics, name)
    call()
    return getattr(emulator.settings.statistics, name) - before


@pytest.mark.parametrize("op", RESULTS)
@pytest.mark.parametrize("current", [-1, 1, 3], ids=["no device", "another", "the same"])
def test_a_call_runs_on_its_tensors_device_and_the_current_stream(op, current):
    def call():
        if current >= 0:
            emulator.set_device(current)
        getattr(latenta, op)(**valid_call(op))
        return emulator.current_device()

    emulator.runtime.tensor_device, emulator.stream = 3, 0x1230
    with ThreadPoolExecutor(1) as new_thread:
        assert new_thread.submit(call).result() == current
    assert emulator.runtime.used == {(3, 0x1230)}


def test_streams_haveerror_flags_of_their_own():
    emulator.stream = 0x1230
    latenta.read_cache(**valid_call("read_cache"))
    emulator.stream = 0x4560
    latenta.read_cache(**valid_call("read_cache") | {"slots": torch.tensor([0, 99, 0])})
    native.error_flags[0, 0x1230].check()
    with pytest.raises(ValueError, match="read_cache: slots"):
        native.error_flags[0, 0x4560].check()


@pytest.mark.parametrize("op", RESULTS)
def test_a_gpu_older_than_ampere_is_refused(op):
    emulator.runtime.device.major = 7
    with pytest.raises(ValueError, match=f"^{op}: .* compute capability 8.0 or later, got 7.0"):
        getattr(latenta, op)(**valid_call(op))


def test_a_failed_launch_is_an_error():
    emulator.settings.tracing = True
    a, b = Random().normal(2, 1, 8, 8)
    latenta.bmm_transpose(a[:, :1], b)
    (emulator.settings.broken,) = (x for x in emulator.settings.traced if x.startswith("wait"))
    with pytest.raises(
        RuntimeError, match=r"^bmm_transpose: CUDA failed in launching a kernel: a "
    ):
        latenta.bmm_transpose(a[:, :1], b)


def test_limits_are_refused_by_name():
    a, b = torch.zeros(1, 1, 0), torch.zeros(1, 0, 1)
    with pytest.raises(ValueError, match=r"a must have at most 2\^30 entries"):
        latenta.bmm_transpose(a.expand(2**30 + 1, 1, 0), b[..., :0])
    odd = torch.frombuffer(bytearray(9), dtype=torch.float32, offset=1, count=1).view(1, 1, 1)
    with pytest.raises(ValueError, match="out must start at a multiple of its element size"):
        latenta.bmm_transpose(a, b, out=odd)
    q, cu, lse = a.expand(2**16, 2**15, 0), offsets([2**16]), torch.zeros(1, 1)
    with pytest.raises(ValueError, match=r"q must have at most 2\^30 tokens times heads"):
        latenta.varlen_attention(q, a, a, cu, offsets([1]), scale=1.0, lse=lse)


@pytest.mark.parametrize(("heads", "queries"), [(16, 1), (64, 1), (16, 4)])
def test_heads_and_queries_share_one_read_of_the_cache(heads, queries):
    random = Random()
    cache, table = random.paged([333], 16)
    inputs = (*random.normal(queries, heads, 576).split(512, 2), cache, table, torch.tensor([333]))
    options = {"scale": 0.1, "cu_seqlens_q": offsets([queries])}
    assert counted("copied_bytes", lambda: latenta.mla_decode(*inputs, **options)) == 333 * 576 * 2


def tasks_of(lengths, multiprocessors, **options):
    """The number of tasks, from the plan that the call leaves in its workspace."""
    random, workspaces, allocate = Random(), [], native._allocate
    emulator.runtime.device.multiprocessors = multiprocessors
    # So many heads take a tile that fills a multiprocessor.
    q, k = random.normal(len(lengths), 17, 8), random.normal(sum(lengths), 1, 8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            native, "_allocate", lambda *x: workspaces.append(allocate(*x)) or workspaces[0]
        )
        cu_q = offsets([1] * len(lengths))
        latenta.varlen_attention(q, k, k, cu_q, offsets(lengths), scale=1.0, **options)
    return int(workspaces[0][:8].view(torch.int64))  # The plan's header starts with its tasks.


def test_the_plan_splits_just_enough_to_fill_the_gpu():
    assert tasks_of([8192], 1) == 1
    assert tasks_of([8192], 16) == 16
    assert tasks_of([2048] * 4, 16) == 16
    assert tasks_of([512] * 16, 16) == 16
    assert 8 + 12 <= tasks_of([64] * 8 + [8192], 16) <= 8 + 64
    assert tasks_of([8192], 1, batch_invariant=True) == tasks_of([8192], 99, batch_invariant=True)


def test_scratch_memory_does_not_grow_with_queries_or_keys(monkeypatch):
    class AskedError(Exception):
        pass

    def refuse(index, size):
        raise AskedError(size)

    def scratch(queries, length):
        cache = LatentCache.allocate(1, 64)
        q = torch.zeros(1, 16, 576).bfloat16().expand(queries, -1, -1).split(512, 2)
        pages = torch.zeros(1, length // 64, dtype=torch.int32), torch.tensor([length])
        with pytest.raises(AskedError) as asked:
            latenta.mla_decode(*q, cache, *pages, cu_seqlens_q=offsets([queries]), scale=1.0)
        return asked.value.args[0]

    monkeypatch.setattr(native, "_allocate", refuse)
    assert 0 < scratch(100, 512) == scratch(500, 2**20)


@pytest.mark.parametrize(
    ("rank", "tokens", "launches", "by_cublas"), [(48, 2, 3, 0), (None, 2, 2, 0), (48, 64, 2, 3)]
)
def test_preprocess_is_a_few_launches(rank, tokens, launches, by_cublas):
    random, places = Random(), torch.arange(tokens)
    weights = random.weights(LayerShape(64, rank, 2, 64, 8, 32, 8))
    cache = LatentCache.allocate(1, tokens, latent_dim=64, rope_dim=8)
    latenta.mla_preprocess(
        random.normal(tokens, 64), weights, latenta.rope_table(64, 8), places, cache, places
    )
    statistics = emulator.settings.statistics
    assert (statistics.launches, statistics.cublas_calls) == (launches, by_cublas)


def decode_step(lengths, dtype=torch.bfloat16, form=None, quant=None, **options):
    """Returns a step of a layer like DeepSeek-V3's, with its batch."""
    random = Random(dtype)
    weights = random.weights(LayerShape(64, 48, 3, 128, 16, 32, 80))
    layer = latenta.MLAAttention(weights.quantize(form) if form else weights, **options)
    plain, table = random.paged(lengths, 16, 128, 16)
    cache, _ = layer.allocate_caches(plain.pages, 16, quant=quant)
    rows = (x.flatten(0, 1).nan_to_num().to(cache.dtype) for x in (plain.latent, plain.rope))
    latenta.write_cache(*rows, cache, torch.arange(plain.pages * 16))
    hidden, cos_sin = random.normal(len(lengths), 64), latenta.rope_table(max(lengths), 16)
    batch = latenta.Batch.build(table, lengths, 16)
    return lambda: layer(hidden, cos_sin, cache, batch), batch


@pytest.mark.parametrize(
    ("lengths", "settings", "launches"),
    [
        ([900], {}, 6),
        ([700, 1, 40], {"form": "fp8", "quant": "fp8"}, 6),
        ([3] * 33 + [600, 5], {}, 6),
        ([1100, 20], {"batch_invariant": True}, 6),
        ([16], {}, 6),  # Nothing is merged.
        ([900], {"dtype": torch.float16}, 7),
    ],
)
def test_a_dense_decode_layer_is_six_launches(lengths, settings, launches):
    step, _ = decode_step(lengths, **settings)
    outs = []
    assert counted("launches", lambda: outs.append(step())) == launches
    with choice.chosen("pytorch"):
        expected = step()
    assert ((outs[0] - expected).abs().amax(1) <= 2**-6 * expected.abs().amax(1)).all()


def test_shared_launches_report_a_bad_length_as_others_do(monkeypatch):
    step, batch = decode_step([300, 200])
    batch.seq_lens[0] = 9999
    out = step()
    with pytest.raises(ValueError, match="mla_decode: seq_lens"):
        latenta.check_indices()
    assert (out[0].isnan().all(), out[1].isfinite().all()) == (True, True)
    batch.seq_lens[0], batch.positions[1] = 300, 9999
    monkeypatch.setenv("LATENTA_CHECK", "1")
    with pytest.raises(ValueError, match="mla_preprocess: positions"):
        step()


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", ["fp8", "fp8 by row", "int8", "static int8", "weight-only int8"])
def test_a_large_product_of_8_bit_weights_reaches_cublas(form, dtype, has_bias):
    random = Random(dtype)
    x, weight = random.normal(256, 272), random.normal(139, 272).float()
    # Such weights are subnormal in float16.
    x, weight = x * 1000, weight * 2.0 ** (torch.arange(272) // 128 - 20)
    plain = latenta.Projection(weight, random.normal(139, std=0.01) if has_bias else None)
    integers = to_int8(plain)
    by_row = (weight / integers.scale[:, None]).to(torch.float8_e4m3fn)
    projection = {
        "fp8": to_fp8(plain),
        "fp8 by row": latenta.Fp8Projection(by_row, *integers[1:]),
        "int8": integers,
        "static int8": to_static_int8(plain, x),
        "weight-only int8": latenta.WeightOnlyInt8Projection(*integers),
    }[form]
    emulator.reset()  # Calibration has run a product.
    assert_accurate(latenta.project(x, projection), reference.project(x, projection))
    statistics = emulator.settings.statistics
    assert (statistics.cublas_calls, statistics.mma) == (1, 0)

    emulator.runtime.cublas_declines = True
    assert_accurate(latenta.project(x, projection), reference.project(x, projection))
    assert statistics.mma > 0


@pytest.mark.parametrize(("tokens", "outputs", "calls"), [(2050, 9, 2), (256, 16400, 2)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_such_a_product_goes_in_bands(tokens, outputs, calls, has_bias):
    random = Random()
    bias = random.normal(outputs) if has_bias else None
    x = random.normal(tokens, 16)
    projection = to_fp8(latenta.Projection(random.normal(outputs, 16), bias))
    magnitude = x.abs().double() @ dequantize(projection, torch.float64).abs().T + has_bias
    assert_accurate(latenta.project(x, projection), reference.project(x, projection), magnitude)
    assert emulator.settings.statistics.cublas_calls == (calls if has_bias or outputs > 9 else 1)


def test_a_float32_result_takes_no_rounded_weight():
    random = Random()
    x, projection = random.normal(256, 32), to_fp8(latenta.Projection(random.normal(40, 32)))
    out = latenta.project(x, projection, out_dtype=torch.float32)
    assert_accurate(out, reference.project(x, projection))
    assert emulator.settings.statistics.cublas_calls == 0


@pytest.mark.parametrize("form", ["fp8", "int8"])
def test_a_prefills_8_bit_projections_reach_cublas(form):
    random, places = Random(), torch.arange(256)
    weights = random.weights(LayerShape(64, 48, 2, 64, 16, 32, 16)).quantize(form)
    cache = LatentCache.allocate(1, 256, latent_dim=64, rope_dim=16)
    inputs = random.normal(256, 64), weights, latenta.rope_table(256, 16), places, cache, places
    q = latenta.mla_preprocess(*inputs).q
    assert emulator.settings.statistics.cublas_calls == 3
    with choice.chosen("pytorch"):
        expected = latenta.mla_preprocess(*inputs).q
    assert ((q - expected).abs().amax(2) <= 2**-5 * expected.abs().amax(2)).all()


@pytest.fixture
def product():
    random = Random()
    return random.normal(70, 1, 40), random.normal(1, 48, 40).mT


def test_cublas_has_a_workspace_for_the_product_alone_and_gets_its_math_mode_back(product):
    emulator.handle[1] = 3
    assert counted("cublas_calls", lambda: latenta.bmm_transpose(*product)) == 1
    assert emulator.handle[1:] == [3, 0, 256]


def test_without_cublas_latenta_multiplies_by_itself(product, monkeypatch):
    monkeypatch.setattr(native, "_cublas", lambda index: (0, 0, None))
    assert_accurate(latenta.bmm_transpose(*product), reference.bmm_transpose(*product))
    assert emulator.settings.statistics.mma > 0


def test_a_handle_on_another_stream_is_refused(product, monkeypatch):
    given = native._cublas(0)
    monkeypatch.setattr(native, "_cublas", lambda index: given)
    emulator.stream = 0x1230
    with pytest.raises(ValueError, match=r"a handle that is set to context\.stream"):
        latenta.bmm_transpose(*product)
