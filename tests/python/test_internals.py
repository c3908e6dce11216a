"""What latenta takes from PyTorch's private functions, and from Python's import system."""

import re
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

import gpus
from latenta._core import internals


def test_private_functions_are_called_in_one_file(root):
    files = (root / "python/latenta").rglob("*.py")
    assert [x.name for x in files if re.search(r"torch\._C\b", x.read_text())] == ["internals.py"]


def test_the_package_has_at_most_17_entries(root):
    names = {x.name for x in (root / "python/latenta").iterdir()} - {"__pycache__"}
    assert len(names) <= 17


def test_each_watcher_is_noticed():
    assert not internals.is_watched()
    for watcher in (FlopCounterMode(display=False), torch.device("cpu"), torch.profiler.profile()):
        with watcher:
            assert internals.is_watched()
    seen = []
    torch.vmap(lambda x: seen.append(internals.is_watched()) or x)(torch.ones(1))
    assert seen == [True]


@gpus.needs_hardware
def test_the_current_cuda_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert internals.current_stream(stream.device_index) == stream.cuda_stream


def test_a_group_is_found_by_name_with_its_timeout():
    timeout = timedelta(seconds=17)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    try:
        group = internals.process_group_named(dist.group.WORLD.group_name)
        assert (group, internals.timeout_of(group)) == (dist.group.WORLD, timeout)
    finally:
        dist.destroy_process_group()


def test_the_import_hook_goes_once_it_has_served(run):
    pytest.importorskip("transformers")
    script = """import sys, latenta
def hooks(): return [x for x in sys.meta_path if type(x).__module__.startswith("latenta.")]
assert len(hooks()) == 3 and not {"transformers", "triton.language"} & set(sys.modules)
import transformers.modeling_utils, transformers.models.auto.configuration_auto
print("left:", hooks())"""
    assert "left: []" in run(sys.executable, "-c", script)
