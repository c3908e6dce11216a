import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, settings

import gpus
import latenta
from fixtures import frozen_heap, kernels, missing, root, run, trained
from latenta.integrations.ascend import weights as nz_weights

__all__ = ["frozen_heap", "kernels", "missing", "root", "run", "trained"]

pytest.register_assert_rewrite("preprocessing", "support")

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.register_profile("long", settings.get_profile("seeded"), max_examples=1500)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=15)
settings.load_profile("seeded")


OTHER = "triton" if gpus.TRITON else "pytorch" if gpus.PYTORCH else "cuda"
SETS = {} if gpus.EMULATED or OTHER != "cuda" else {x.name: x for x in latenta.instruction_sets()}


@pytest.fixture
def gpu(monkeypatch):
    """Sends calls on CPU tensors to the CUDA or Triton kernels, with or without hardware."""
    monkeypatch.setattr(nz_weights, "kernels_read_strips", lambda weight: False)
    with gpus.kernels_of_a_gpu(monkeypatch):
        yield
    latenta.check_indices()


@pytest.fixture(params=[*SETS, OTHER])
def backend(request):
    """Runs a test on each build of the kernels."""
    if request.param in gpus.BACKENDS:
        request.getfixturevalue("gpu")
        yield request.param
        return
    name, features, supported = SETS[request.param]
    if name == "avx512_vnni" and not {"quantised", "test_packed_weights.py"} & {
        *request.path.parts
    }:
        pytest.skip("apart from integer products, these are the kernels of avx512")
    if not supported:
        pytest.skip(f"this processor lacks {features}")
    before = latenta.active_isa()
    latenta.select_isa(name)
    assert latenta.active_isa() == name
    yield name
    latenta.select_isa(before)


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture
def set_threads(backend):
    if backend in gpus.BACKENDS:
        pytest.skip("a GPU does not use the CPU's threads")
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def checked_at_once(monkeypatch):
    """With this, an emulated GPU refuses all that the CPU does."""
    monkeypatch.setenv("LATENTA_CHECK", "1")


@pytest.fixture(scope="module")
def group_of_one():
    """Makes this process the only rank of the default group."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def may_pack(backend):
    if backend == "cuda":
        pytest.skip("weights are packed only on a CPU")
