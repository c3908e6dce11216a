"""What the build recorded about itself."""

from pathlib import Path

from latenta._core.library import extension


def why_cpu_only() -> str:
    """Why the CUDA back end was left out, with the toolchain's own error; empty if it was built."""
    return Path(extension.__file__).with_name("why_cpu_only.txt").read_text(errors="replace")
