"""The plug-in depends on ggml's private layout, so it works only in the commit it was built for."""

import numpy as np

from llama.programs import GREETING, ROOT, run

OLD = {
    "source": ROOT / "build/llama-cpp/0.3.36/vendor/llama.cpp",
    "binaries": ROOT / "build/llama-old/bin",
}


def test_the_plugin_declines_in_another_commit_and_changes_no_bit(compiled):
    program = compiled("one_node", **OLD)
    stock, ours = run([program]), run([program], plugin=True)

    lines = [line for line in ours.log.splitlines() if line.startswith("latenta:")]
    assert len(lines) == 1
    assert "f5e6915" in lines[0]
    assert "the plug-in does nothing" in lines[0]
    assert ours.output == stock.output
    assert len(stock.output.split()) == 4 * 8 * 64


def test_the_plugin_takes_the_same_node_in_its_own_commit(compiled):
    program = compiled("one_node")
    stock, ours = run([program]), run([program], plugin=True)

    assert GREETING.search(ours.log)
    assert ours.nodes()["ran"] == 1
    expected, actual = (np.loadtxt(done.output.splitlines()) for done in (stock, ours))
    assert ours.output != stock.output  # ggml sums the values in float16.
    np.testing.assert_allclose(actual, expected, atol=2e-3)
