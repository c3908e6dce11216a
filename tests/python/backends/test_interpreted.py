"""What only Triton has, in its interpreter. test_choice.py runs it."""

import pytest
import torch

import gpus
import latenta
from latenta import reference
from latenta.backends.triton.options import ARCHITECTURES, SAFE
from latenta.cli import doctor, main
from latenta.models.synthetic import Random
from support import assert_accurate, assert_state_accurate, offsets

pytestmark = pytest.mark.skipif(not gpus.TRITON, reason="runs within test_choice.py")


@pytest.fixture(params=[*(x for x in ARCHITECTURES if x != "interpreter"), "unknown"])
def chip(request, gpu, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "interpreter", ARCHITECTURES.get(request.param, SAFE))


def test_decode_in_the_tiles_of(chip):
    random = Random()
    cache, table = random.paged([70], 16)
    inputs = *random.normal(1, 20, 576).split(512, 2), cache, table, torch.tensor([70])
    assert_state_accurate(*(each.mla_decode(*inputs, scale=0.1) for each in (latenta, reference)))


def test_prefill_in_the_tiles_of(chip):
    q, k, v = (Random(seed=width).normal(140, 1, width) for width in (192, 192, 128))
    inputs = q, k.flip(0), v, offsets([135, 5]), offsets([135, 5])
    states = (each.varlen_attention(*inputs, scale=0.1) for each in (latenta, reference))
    assert_state_accurate(*states)


def test_every_fp8_code_in_the_operands_of(chip):
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    a = torch.tensor([[[448.0, -0.0]], [[-3.3, 1e-3]]])
    inputs = a, codes.expand(1, 2, -1), 0.5
    got, exact = (each.bmm_transpose_fp8(*inputs) for each in (latenta, reference))
    assert torch.equal(got.isnan(), exact.isnan())
    assert_accurate(got.nan_to_num(), exact.nan_to_num())
    assert got[0, 0, :127].tolist() == (codes[:127].float() * 224).tolist()


def test_more_sequences_than_one_scan_takes(gpu):
    random, counts = Random(), [0] * 255 + [2, 1, 0, 3]
    inputs = *random.normal(3, 6, 1, 16), offsets(counts), offsets(counts)
    states = (each.varlen_attention(*inputs, scale=0.1) for each in (latenta, reference))
    assert_state_accurate(*states)


def test_doctor_says_what_runs_where(gpu, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "CHECKS", {x: doctor.CHECKS[x] for x in ("merge_states", "mrope")})
    monkeypatch.setattr(doctor, "TILE_CHECKS", {})
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert "On cpu, Triton: bmm_transpose, bmm_transpose_fp8, merge_states, " in output
    assert "On cpu, PyTorch: compress, index_scores, mrope, " in output
    assert "All operators agree with their references on cpu" in output
