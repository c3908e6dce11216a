"""What the host side asks of CUDA, as the emulated runtime sees it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import latenta
from calls import RESULTS, valid_call
from gpus import emulator, needs_emulation
from latenta import LatentCache, reference
from latenta.backends import native
from latenta.models.synthetic import LayerShape, Random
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
    ("rank", "tokens", "launches", "by_cublas"), [(48, 2, 4, 0), (None, 2, 2, 0), (48, 64, 2, 3)]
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
