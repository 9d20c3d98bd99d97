"""Convert a tf.contrib.quantize checkpoint into a qat one."""

import argparse

from qat.config import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN", help="a checkpoint with its .meta; never changed")
    parser.add_argument("target", metavar="OUT", help="the new checkpoint's prefix")
    parser.add_argument("--weight_bits", type=int, default=8, help="as it was trained")
    parser.add_argument("--activation_bits", type=int, default=8, help="as it was trained")
    parser.add_argument("--symmetric", action="store_true", help="as it was trained")


def run(arguments: argparse.Namespace) -> None:
    names = ("weight_bits", "activation_bits", "symmetric")
    config = Config(**{name: getattr(arguments, name) for name in names})

    from qat.frontends.graph.conversion import convert

    missing = convert(arguments.source, arguments.target, config)
    print(f"Wrote {arguments.target}. Tensors that contrib had no range for: {missing}")
