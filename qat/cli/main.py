"""Parses the command line and reports errors."""

import argparse
import faulthandler
import logging
import os
import sys

from absl.flags import argparse_flags

from qat.cli import checkpoint, demo, export, inspect, ops, quantize, report, run
from qat.errors import QatError

COMMANDS = (inspect, quantize, report, ops, run, export, checkpoint, demo)


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse_flags.ArgumentParser(
        prog="qat",
        description="Quantization-aware training for TensorFlow.",
        inherited_absl_flags=None,
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, inherited_absl_flags=None
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser.parse_args(argv[1:])


def _silence_native_logs() -> None:
    """TensorFlow and LiteRT write notices that no setting turns off, and that would bury ours."""
    sys.stderr = open(os.dup(2), "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    faulthandler.enable()
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.CRITICAL)


def main() -> None:
    arguments = _parse(sys.argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if arguments.run is not run.run:
        _silence_native_logs()
    try:
        arguments.run(arguments)
    except QatError as error:
        sys.exit(f"qat: {str(error).splitlines()[0]}")
    except BrokenPipeError:  # As after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
