"""Parses the command line and reports errors."""

import argparse
import os
import sys

from absl.flags import argparse_flags

from qat.cli import checkpoint, demo, export, run
from qat.errors import QatError

COMMANDS = {"demo": demo, "run": run, "export": export, "checkpoint": checkpoint}


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse_flags.ArgumentParser(
        prog="qat",
        description="Quantization-aware training for TensorFlow.",
        inherited_absl_flags=None,
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, inherited_absl_flags=None
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser.parse_args(argv[1:])


def main() -> None:
    arguments = _parse(sys.argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        arguments.run(arguments)
    except QatError as error:
        sys.exit(f"qat: {error}")
