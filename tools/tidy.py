"""Runs clang-tidy on the C and C++ files given, or on all of them."""

import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nanobind

ROOT = Path(__file__).parents[1]
KERNELS = [x for x in (ROOT / "src/cpu").rglob("*.cpp") if "::LATENTA_ISA" in x.read_text()]
X86, ARM = (f"--target={machine}-linux-gnu" for machine in ("x86_64", "aarch64"))
AVX512 = [X86, "-march=sapphirerapids", "-DLATENTA_AVX512"]

# The kernels are one source, so the narrowest and the widest set take every branch of it; the
# first only where a file has any. Of the others only the vector layer differs, which any one file
# includes.
SETS = {
    "portable": [],
    "amx": [*AVX512, "-DLATENTA_INTEGER_DOT", "-DLATENTA_BFLOAT16_DOT", "-DLATENTA_AMX"],
}
SAMPLED_SETS = {
    "avx2": [X86, "-march=haswell", "-DLATENTA_AVX2"],
    "avx512": AVX512,
    "neon_bf16": [ARM, "-march=armv8.6-a", "-DLATENTA_NEON", "-DLATENTA_BFLOAT16_DOT"],
}
SAMPLE = ROOT / "src/cpu/ops/probes.cpp"
CHOOSER = ROOT / "src/core/instruction_sets.cpp"
CHOICES = [[X86, "-DLATENTA_HAS_AMX=has_amx"], [ARM, "-DLATENTA_HAS_NEON_BF16=has_neon_bf16"]]

# GPU code is read as the emulation builds it, which needs no CUDA toolkit.
EMULATION = ROOT / "tests/emulation"
EMULATED = [
    *("-xc++", "-Wno-unknown-pragmas", '-DLATENTA_CUDA_ARCHITECTURES=""'),
    *(f"-I{x}" for x in (EMULATION / "include", EMULATION, ROOT / "bindings")),
]

# The plug-in is read with the headers of the pinned llama.cpp, which `make llama-source` unpacks.
GGML = (
    Path(os.environ.get("LLAMA_CPP") or ROOT / "build/llama-cpp/0.3.38/vendor/llama.cpp") / "ggml"
)
PLUGIN = [
    *(f"-isystem{GGML / folder}" for folder in ("include", "src")),
    *('-DLATENTA_GGML_VERSION="1.0.0"', '-DLATENTA_GGML_COMMIT="0000000"'),
]

GCC_HEADERS = subprocess.check_output(["g++", "-print-file-name=include"], text=True).strip()

FLAGS = [
    # omp.h is GCC's, and has one attribute that Clang does not know.
    *(f"-idirafter{GCC_HEADERS}", "-D__malloc__(...)=__malloc__"),
    *("-std=c++20", "-fopenmp", "-Wall", "-Wextra", "-Wshadow"),
    *(f"-I{ROOT / folder}" for folder in ("include", "src")),
    *(f"-isystem{x}" for x in (nanobind.include_dir(), sysconfig.get_path("include"))),
    *('-DLATENTA_VERSION=""', '-DLATENTA_COMPILER=""', '-DLATENTA_ISA_NAME=""'),
]
C_FLAGS = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wshadow", f"-I{ROOT / 'include'}"]


def flags_of(sets: dict[str, list[str]]) -> list[list[str]]:
    return [[f"-DLATENTA_ISA={name}", *flags] for name, flags in sets.items()]


def builds_of(file: Path) -> list[list[str]]:
    """The flags of each way in which `file` is compiled."""
    if file.name == "against_cute.cu":
        return []  # CuTe needs the CUDA toolkit's own headers.
    if any(file.is_relative_to(x) for x in (ROOT / "src/cuda", ROOT / "tests/hopper", EMULATION)):
        return [EMULATED]
    if file.is_relative_to(ROOT / "integrations/ggml"):
        return [PLUGIN]
    if file.is_relative_to(ROOT / "tests/llama"):
        return [[*PLUGIN, f"-isystem{GGML.parent / 'include'}"]]
    if file == SAMPLE:
        return flags_of(SETS | SAMPLED_SETS)
    if file in KERNELS:
        return flags_of(SETS if "\n#if" in file.read_text() else {"amx": SETS["amx"]})
    return CHOICES if file == CHOOSER else [[]]


def has_headers(flags: list[str]) -> bool:
    """Another architecture's come with its cross compiler."""
    compilers = [x.removeprefix("--target=") + "-g++" for x in flags if x in (X86, ARM)]
    return all(map(shutil.which, compilers))


def is_clean(file: Path, flags: list[str]) -> bool:
    common = C_FLAGS if file.suffix == ".c" else FLAGS
    command = ["clang-tidy", "--quiet", str(file), "--", *flags, *common]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(done.stdout or done.stderr, flush=True)
    return done.returncode == 0


def main() -> int:
    folders = ("tests", "bindings", "examples", "integrations", "src")
    files = [Path(name).resolve() for name in sys.argv[1:]] or [
        file
        for folder in folders
        for file in sorted((ROOT / folder).rglob("*"))
        if file.suffix in (".c", ".cpp", ".cu")
    ]
    wanted = [(file, flags) for file in files for flags in builds_of(file)]
    jobs = [job for job in wanted if has_headers(job[1])]
    if len(jobs) < len(wanted):
        print(f"clang-tidy: {len(wanted) - len(jobs)} compilations lack a cross compiler")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        clean = list(pool.map(lambda job: is_clean(*job), jobs))
    print(f"clang-tidy: {sum(clean)} of {len(jobs)} compilations are clean")
    return 0 if all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
