"""The manual's figures are those of the run that is kept beside it."""

import json

import pytest

from latenta.cli.bench import CASES


@pytest.fixture
def tool(root, monkeypatch):
    monkeypatch.syspath_prepend(root / "tools")
    import bench_manual

    return bench_manual


@pytest.mark.parametrize("page", ["README.md", "docs/benchmarks.md"])
def test_a_page_is_as_the_tool_would_write_it(page, root, tool):
    text = (root / page).read_text()
    assert "<!-- figures: " in text
    assert tool.filled(text, tool.blocks_of(json.loads(tool.RUN.read_text()))) == text


def test_each_case_of_the_manual_exists(tool):
    wanted = {*tool.MODELS, *tool.KERNELS, *tool.VENDORS, *tool.FIGURES}
    assert wanted <= {case.name for case in CASES}
