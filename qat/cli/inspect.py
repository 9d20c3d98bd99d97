"""Show what would be quantized in a model, what would stay float, and the costs."""

import argparse
import json

import qat
from qat.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("--format", choices=("text", "json"), default="text")


def run(arguments: argparse.Namespace) -> None:
    settings = flags.model_settings(arguments)
    found = qat.inspect(arguments.model, **settings)
    print(json.dumps(found.to_dict(), indent=1) if arguments.format == "json" else found)
