"""`python -m backends.for_ascend CHIP [CALL...]` prints a line of JSON for each kernel that the
calls launch: what Ascend's compiler made of it. `make ascend-compiler` installs what it needs."""

import json
import sys
from unittest import mock

import torch
import triton
import triton.language as tl

from backends.ascend_compiler import complaints_about, lower
from backends.launches import CALLS
from latenta.backends.choice import chosen
from latenta.backends.triton import attention, launch, trial

CORES = {True: 24, False: 48}  # Those that multiply matrices, and the others


@triton.jit
def too_large(x):
    i = tl.arange(0, 65536)
    tl.store(x + i, tl.load(x + i) + tl.load(x + 65536 + i))


@triton.jit
def divided_mask(x, y, count):
    i = tl.arange(0, 64)
    tl.store(y + i, tl.load(x + i, i // 3 < count, 0), i < count)


@triton.jit
def gathered_rows(x, rows, y):
    i, j = tl.arange(0, 16), tl.arange(0, 64)[None, :]
    tl.store(y + i[:, None] * 64 + j, tl.load(x + tl.load(rows + i)[:, None] * 64 + j))


# Each shows that one of the checks can fail.
FAULTY = {
    "too large": lambda: too_large[1,](x=torch.zeros(1)),
    "divided mask": lambda: divided_mask[1,](x=torch.zeros(1), y=torch.zeros(1), count=5),
    "gathered rows": lambda: gathered_rows[1,](
        x=torch.zeros(1), rows=torch.arange(1), y=torch.zeros(1)
    ),
}


def report(chip, name, kernel, grid, arguments):
    lowered = lower(kernel, arguments, chip)
    found = lowered._asdict() | {"call": name, "kernel": kernel.fn.__name__, "grid": grid[0]}
    found |= {key: arguments.get(key) for key in ("programs", "wide")}
    found |= {"linalg": len(lowered.linalg), "complaints": complaints_about(lowered, chip)}
    print(json.dumps(found), flush=True)


def main(chip, *names):
    def cores(device, multiplies=True):
        return CORES[multiplies]

    for name in names or [*CALLS, *FAULTY]:

        def compile_only(kernel, *, grid, warmup, name=name, **arguments):
            report(chip, name, kernel, grid, arguments)

        with (
            mock.patch.object(triton.JITFunction, "run", compile_only),
            mock.patch.multiple(
                launch, architecture_of=lambda _: chip, processors_of=cores, INTERPRETED=True
            ),
            mock.patch.object(attention, "processors_of", cores),
            mock.patch.object(trial, "admit"),
            chosen("triton"),
        ):
            (CALLS | FAULTY)[name]()


if __name__ == "__main__":
    main(*sys.argv[1:])
