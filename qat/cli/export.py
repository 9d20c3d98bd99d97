"""Write a frozen, quantized eval graph as an int8 .tflite file."""

import argparse

import qat
from qat.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("graph", metavar="FROZEN.pb", help="a .pb or .pbtxt file")
    flags.add_ends(parser)
    flags.add_file_settings(parser)
    parser.add_argument(
        "--input_range",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="of the network's input, which a contrib checkpoint does not record",
    )


def run(arguments: argparse.Namespace) -> None:
    names = ("inputs", "outputs", "input_range", "integer_io", "packed")
    qat.export_frozen(
        arguments.graph, arguments.output, **{n: getattr(arguments, n) for n in names}
    )
    print(flags.wrote(arguments.output))
