"""Takes a kernel through Ascend's compiler as far as that goes without a chip.

It needs triton-ascend in place of Triton, so it runs in a process of its own.
"""

import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import ascendnpuir
from triton._C.libtriton import ir
from triton.backends.ascend import compiler, utils
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

TOOLS = Path(ascendnpuir.__file__).parent / "bin"
SECONDS = 300


class Lowered(NamedTuple):
    linalg: str
    cores: str  # "aiv" for vector cores alone, or "mix"
    masks: int
    lost_masks: int
    row_loops: int  # Copies that have become a loop over rows or values


def _masks(text):
    """A load's second operand, or a store's third."""
    return len(re.findall(r"tt\.load %[\w#]+, %|tt\.store %[\w#]+, %[\w#]+, %", text))


def lower(kernel, arguments, arch):
    """`arguments` are those of a launch, by name."""
    backend, is_950 = compiler.AscendBackend(GPUTarget("npu", arch, 0)), "950" in arch
    options = backend.parse_options({"compile_on_910_95": is_950, "enable_select_analysis": is_950})
    signature, constants = {}, {}
    for parameter in kernel.params:
        value = arguments[parameter.name]
        is_one = type(value) is int and value == 1 and not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or is_one:
            constants[parameter.name] = value
        else:
            signature[parameter.name] = mangle_type(value)
    context, meta = ir.context(), dict(options.__dict__)
    ir.load_dialects(context)
    source = ASTSource(kernel, signature, constants)
    module = source.make_ir(options, backend.get_codegen_implementation(), {}, context)
    module = compiler.make_ttir(module, meta, options)
    step = f"--discrete-mask-access-conversion=compile-on-910-95={is_950}"
    command = utils._get_triton_adapter_opt_path(), step
    kept = subprocess.run(command, input=str(module), capture_output=True, text=True, check=True)
    linalg = compiler.ttir_to_linalg(module, meta, options, named_ops=True)
    linalg, meta = compiler._parse_linalg_metadata(linalg, meta)
    masks, loops = _masks(str(module)), linalg.count("ExtractedLoadOrStore")
    return Lowered(linalg, meta["mix_mode"], masks, masks - _masks(kept.stdout), loops)


def complaints_about(lowered, arch):
    """Empty for a pass. The exit status is always 1, as the last tool is not published."""
    is_950 = "950" in arch
    flags = ["--enable-hfusion-compile=true", "--enable-triton-kernel-compile=true"]
    flags += ["--disable-ffts" if is_950 else "--enable-hivm-compile=true"]
    flags += [
        f"--enable-auto-{x}={str(not is_950).lower()}" for x in ("multi-buffer", "bind-sub-block")
    ]
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "kernel.mlir")).write_text(lowered.linalg)
        done = subprocess.run(
            [
                TOOLS / "bishengir-compile",
                source,
                f"--target={arch}",
                *flags,
                f"--save-temps={folder}",
                "-o",
                f"{folder}/out",
            ],
            env=os.environ | {"PATH": f"{TOOLS}{os.pathsep}{os.environ['PATH']}"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=SECONDS,
            check=False,
        )
        has_result = Path(folder, "module.hivm.opt.mlir").exists()
    lines = done.stdout.splitlines()
    # A note means that the kernel fitted only with an optimisation off.
    found = [
        x for x in lines if ("error:" in x and "External hivmc run fails" not in x) or "[NOTE]" in x
    ]
    return found if found or has_result else [f"no result: {done.stdout[-2000:]}"]
