"""A trained model and a real text, for when the user names none."""

from pathlib import Path
from pydoc_data.topics import topics

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOPE_PAIRS = 4  # So that absorption has weights to absorb, and an 8-bit cache keys to round


def model_folder() -> Path:
    """Where the converted model is kept: with huggingface_hub's other files."""
    from huggingface_hub import cached_assets_path

    return (
        cached_assets_path("latenta", "models", "converted")
        / f"{Path(SOURCE).name}-mla-{NOPE_PAIRS}"
    )


def reference_text(*names: str) -> str:
    """Sections of Python's language reference, which comes with Python; by default all."""
    return " ".join(" ".join(topics[name] for name in names or sorted(topics)).split())
