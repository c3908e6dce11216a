"""The `latenta` command."""

import argparse
import sys
from collections.abc import Sequence

import torch

import latenta
from latenta.cli import bench, convert, demo, doctor, serve
from latenta.cli.common import CommandError, at_least


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="latenta", description="Kernels for MLA attention and M-RoPE."
    )
    parser.add_argument("--version", action="version", version=f"latenta {latenta.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (demo, serve, convert, bench, doctor):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("--threads", type=at_least(1), help="by default PyTorch's number")
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    options = parser.parse_args(arguments)
    if options.threads:
        torch.set_num_threads(options.threads)
    try:
        with torch.no_grad():
            status: int = options.run(options)
    except (CommandError, OSError) as error:
        print(f"latenta {options.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
