import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_continuous_batching(kernels, capsys):
    runpy.run_path(str(ROOT / "examples/continuous_batching.py"), run_name="__main__")
    assert "Every request got the tokens that it gets alone" in capsys.readouterr().out
    assert kernels["mla_decode"] > 0
    assert kernels["merge_states"] > 0


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{x}.md" for x in ("operators", "layer", "quantisation", "sparse", "flash-mla")),
    ],
)
def test_the_python_in_the_docs_runs(page, kernels):
    # A block that needs a checkpoint says so on its first line.
    blocks = re.findall(r"```python\n(?!# With)(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    exec("\n".join(blocks), {})
    assert kernels
