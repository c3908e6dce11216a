"""llama.cpp's own test-backend-ops, which compares the plug-in with ggml's reference code."""

import csv
import re
from random import Random

import pytest

from llama.programs import BIN, run

SAMPLES = {"FLASH_ATTN_EXT": 200, "LIGHTNING_INDEXER": 16, "TOP_K": 60}
TYPES = {"f32", "f16", "bf16", "f8_e4m3", "q8_0", "q4_0"}
PROGRAM = BIN / "test-backend-ops"


@pytest.fixture(scope="module")
def cases():
    listing = run([PROGRAM, "support", "-b", "CPU", "-o", ",".join(SAMPLES), "--output", "csv"])
    return list(csv.DictReader(listing.output.splitlines()))


def is_ours(case):
    """The manual says which cases the plug-in takes."""
    if case.startswith("TOP_K"):
        return int(re.search(r",k=(\d+)", case)[1]) >= 64
    return set(re.findall(r"type\w*=(\w+)", case)) <= TYPES


@pytest.mark.parametrize("operator", SAMPLES)
def test_the_cases_of_an_operator_pass_on_latenta(operator, cases, request, capsys):
    chosen = [f"{operator}({case['op_params']})" for case in cases if case["op_name"] == operator]
    selection = operator
    if not request.config.getoption("--all-cases"):
        sample = set(Random(0).sample(chosen, SAMPLES[operator]))
        chosen = [case for case in chosen if case in sample]  # A few are listed twice.
        selection = ",".join(sample)

    done = run([PROGRAM, "-b", "CPU", "-o", selection], plugin=True)
    if selection == operator:  # The listing leaves out the cases of TOP_K that have ties.
        listed, chosen = set(chosen), re.findall(rf"^ +({operator}\(.*\)):", done.output, re.M)
        assert listed <= set(chosen)

    nodes = done.nodes(operator)
    with capsys.disabled():
        print(f"\n{operator}: {nodes['ran']} of {len(chosen)} cases ran on latenta")
    assert f" {len(chosen)}/{len(chosen)} tests passed" in done.output
    assert nodes["ran"] + nodes["declined"] == len(chosen)
    assert nodes["ran"] == sum(map(is_ours, chosen))
