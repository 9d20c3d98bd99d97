"""Calibrate a model on data, and write it as a verified integer .tflite file."""

import argparse

import qat
from qat.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_data(parser, required=False)
    flags.add_file_settings(parser)


def run(arguments: argparse.Namespace) -> None:
    settings = flags.model_settings(arguments) | flags.data_settings(arguments)
    settings |= {"integer_io": arguments.integer_io, "packed": arguments.packed}
    qat.quantize(arguments.model, path=arguments.output, **settings)
    print(flags.wrote(arguments.output))
