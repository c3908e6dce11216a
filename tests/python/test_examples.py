import re
import runpy
from pathlib import Path

import pytest

import latenta
from models import build, save_with_tokenizer, tokens

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("variant", ["deepseek_v3 yarn bias", "longcat_flash", "glm_moe_dsa"])
def test_continuous_batching(variant, tmp_path, kernels, capsys, monkeypatch):
    model = build(variant)
    prompts = [tokens(1, n, seed=n) for n in (20, 300, 7, 150)]

    def answer(prompt):
        return model.generate(prompt, max_new_tokens=6, do_sample=False)[0, prompt.shape[1] :]

    def words(ids):
        return " ".join(f"w{i}" for i in ids.tolist())

    model.generation_config.eos_token_id = int(answer(prompts[0])[2])
    options = ["--new-tokens", "6", "--pages", "30", "--token-budget", "128"]
    texts = [words(prompt[0]) for prompt in prompts]
    monkeypatch.setattr("sys.argv", ["", save_with_tokenizer(model, tmp_path), *texts, *options])
    runpy.run_path(str(ROOT / "examples/continuous_batching.py"), run_name="__main__")
    out = capsys.readouterr().out
    assert len(answer(prompts[0])) <= 3
    for text, prompt in zip(texts, prompts, strict=True):
        assert f"> {text}\n{words(answer(prompt))}\n" in out
    assert kernels["sparse_mla" if "dsa" in variant else "merge_states"] > 0


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/tutorial.md",
        *(f"docs/{x}.md" for x in ("operators", "layer", "quantisation", "sparse", "deepseek-v4")),
        *(f"docs/{x}.md" for x in ("flash-mla", "ascend")),
    ],
)
def test_the_python_in_the_docs_runs(page, kernels):
    # A block that needs a checkpoint says so on its first line.
    blocks = re.findall(r"```python\n(?!# With)(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    exec("\n".join(blocks), {})
    assert kernels


def test_the_excerpts_in_the_docs_are_those_of_their_files():
    pages = "".join(x.read_text() for x in (ROOT / "docs").glob("*.md"))
    excerpts = re.findall(r'```\w+ title="(.*?)"\n(.*?)```', pages, re.DOTALL)
    assert excerpts
    for path, code in excerpts:
        assert code in (ROOT / path).read_text()


def test_the_reference_has_each_public_name_and_variable():
    listed = set(
        re.findall(
            r"::: latenta\.(?!integrations|synthetic)(\w+)", (ROOT / "docs/api.md").read_text()
        )
    )
    assert listed == set(latenta.__all__) - {"reference"}
    files = [*(ROOT / "python").rglob("*.py"), *(ROOT / "src").rglob("*.c[pu]*")]
    files += (ROOT / "integrations").rglob("*.cpp")
    read = r'(?:environment\(|getenv\(|environ\.get\(|(?:SWITCH|ROUNDING) = )"(LATENTA_\w+)"'
    variables = {name for file in files for name in re.findall(read, file.read_text())}
    documented = re.findall(
        r"^\| `(LATENTA_\w+)`", (ROOT / "docs/environment.md").read_text(), re.M
    )
    assert variables | {"LATENTA_CUDA"} == set(documented)


def test_the_list_of_models_is_that_of_the_families():
    page = runpy.run_path(str(ROOT / "tools/list_models.py"))["page"]()
    assert (ROOT / "docs/models.md").read_text() == f"{page}\n"
