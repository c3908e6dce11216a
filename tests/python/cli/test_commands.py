import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import latenta
from gpus import needs_hardware
from latenta.backends.native import NATIVE
from latenta.bench import (
    attention_cases,
    gpu_cases,
    layer_cases,
    machine,
    plain_cases,
    projection_cases,
    rope_cases,
)
from latenta.bench.measure import DisagreementError, peak_memory, run_race
from latenta.cli import main
from latenta.models.synthetic import LayerShape


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    """Nothing here is timed, so few buffers rotate and the allocator is left alone."""
    for module in (machine, latenta.bench.case):
        monkeypatch.setattr(module, "rotation_bytes", lambda: 1 << 20)


def test_doctor_checks_every_operator(backend, capsys, kernels):
    if backend == "cuda":
        pytest.skip("doctor checks each GPU by itself, whichever CPU kernels are chosen")
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert f"Chosen: {backend} " in out
    assert ("have not yet run on hardware" in out) == bool(latenta.cuda_architectures())
    layers = {"mla_layer", "mla_prepare", "mla_rotate_and_cache", "mla_attend"}
    layers |= {"gated_mlp", "plain_layers"}
    layers |= {x for x in NATIVE if x.startswith("compressed_")}
    assert set(kernels) == set(NATIVE) - layers  # Those launch the others.


@pytest.mark.parametrize("op", NATIVE)
def test_doctor_catches_a_wrong_kernel(op, capsys, monkeypatch):
    native = NATIVE[op]

    def wrong(resources, call):
        native(resources, call)
        if op in ("mla_prepare", "mla_rotate_and_cache", "compressed_prepare"):
            call["queries"].q.add_(1)
            return
        name = {"read_cache": "latent", "mrope": "q", "mla_preprocess": "q"}.get(op, "out")
        writes = op in ("write_cache", "compress")
        (call["cache"].latent.view(torch.uint8) if writes else call[name]).add_(1)

    monkeypatch.setitem(NATIVE, op, wrong)
    assert main(["doctor"]) == 1
    assert op in capsys.readouterr().err


def keys_of(document):
    case = document["cases"][0]
    return {*document, *document["machine"], *case, *case["time"], *case["peers"]["eager"]}


def test_bench_writes_a_table_json_and_a_plot(tmp_path, capsys):
    files = ["--json", str(tmp_path / "b.json"), "--plot", str(tmp_path / "b.png")]
    assert main(["bench", "T=1 states=2", "--rounds", "3", "--no-compile", *files]) == 0
    assert "merge_states T=1 states=2" in capsys.readouterr().out
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")
    document = json.loads((tmp_path / "b.json").read_text())
    assert [case["name"] for case in document["cases"]] == ["merge_states T=1 states=2"]
    # Users store these files: every key of format 1 stays.
    stored = json.loads((Path(__file__).parent / "bench-format-1.json").read_text())
    assert document["format"] == stored["format"]
    assert keys_of(stored) <= keys_of(document)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "matches no case"),
        (["--json", "no/such/folder.json"], "--json must be a file"),
        (["--json", "same.svg", "--plot", "./same.svg"], "must be two files"),
        (["--json", "x" * 305], "File name too long"),
        (["--plot", "plot.txt"], "--plot must end in"),
    ],
)
def test_bench_refuses_bad_arguments_before_it_runs(arguments, message, capsys, kernels):
    assert main(["bench", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not kernels


def test_bench_writes_through_to_the_file_that_it_is_given(tmp_path):
    file, link = tmp_path / ("x" * 250), tmp_path / "link.json"
    file.touch(mode=0o600)
    link.symlink_to(file)
    for path in (file, link):
        file.write_text("")
        assert (
            main(["bench", "T=1 states=2", "--rounds", "3", "--no-compile", "--json", str(path)])
            == 0
        )
        assert json.loads(file.read_text())["cases"]
        assert file.stat().st_mode & 0o777 == 0o600
    assert link.is_symlink()


SMALL_RACES = {
    "decode": lambda: attention_cases.decode(4, [1100, 70], queries=3, page_size=16),
    "prefill": lambda: attention_cases.prefill([70, 9]),
    "GPU decode": lambda: gpu_cases.decode(4, [130, 70], "cpu"),
    "GPU decode, even": lambda: gpu_cases.decode(4, [64, 64], "cpu"),
    "GPU prefill": lambda: gpu_cases.prefill([70, 9], 2, "cpu"),
    "preprocess": lambda: projection_cases.preprocess(LayerShape(128, 64, 2), 5),
    "bmm": lambda: projection_cases.bmm(2, True),
    "mrope": lambda: rope_cases.mrope(5, False),
    "mrope, interleaved": lambda: rope_cases.mrope(1, True),
    "one query": lambda: plain_cases.one_query(2, 4, 2, 32, 70),
    "vision": lambda: plain_cases.vision([20, 9]),
    "llama": lambda: plain_cases.llama([9, 4], True, torch.float32),
    "layer decode": lambda: layer_cases.decode_step(70, torch.bfloat16),
    "layer prefill": lambda: layer_cases.prefill_step(70),
}


@pytest.mark.usefixtures("no_grad")
@pytest.mark.filterwarnings(
    "ignore:.* cannot run", "ignore:.*(kernel not used|has been runtime disabled)"
)
@pytest.mark.parametrize("name", SMALL_RACES)
def test_the_peers_compute_what_latenta_does(name, kernels):
    race = SMALL_RACES[name]()
    peers = set(run_race(name, race, rounds=3, compile_peers=False).peers)
    assert peers
    assert set(race.peers) <= peers <= {*race.peers, *race.optional}
    assert kernels
    if name == "one query":
        odd = replace(race, optional={"odd": lambda: race.latenta() * 1.1})
        with pytest.warns(UserWarning, match="'odd' differs from latenta by .*, and is left out"):
            assert "odd" not in run_race(name, odd, rounds=3, compile_peers=False).peers
    wrong = replace(race, peers={"wrong": lambda: race.latenta() * 1.1})
    with pytest.raises(DisagreementError, match="'wrong' differs"):
        run_race(name, wrong, rounds=3, compile_peers=False)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize("command", ["bench", "demo"])
def test_a_missing_gpu_is_explained(command, capsys):
    assert main([command, "--device", "cuda"]) == 1
    assert "--device cuda cannot run: " in capsys.readouterr().err


@needs_hardware
def test_bench_times_cuda_kernels(capsys):
    assert (
        main(["bench", "--device", "cuda", "B=1 H=16 L=4096", "--rounds", "3", "--no-compile"]) == 0
    )
    printed = capsys.readouterr().out
    assert "cuda kernels" in printed
    assert "us on the host" in printed


def test_peak_memory_counts_what_is_held_at_once():
    def allocate():
        held = torch.empty(1000)
        for _ in range(3):
            torch.empty(500)
        return held

    assert peak_memory(allocate) == 6000
