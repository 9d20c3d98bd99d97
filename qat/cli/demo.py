"""Train a small network, fine-tune it quantized, export it, and compare."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        metavar="DIR",
        help="a folder of MNIST-format files (default: the digits that scikit-learn ships)",
    )


def run(arguments: argparse.Namespace) -> None:
    from qat.demo import datasets

    data = datasets.digits() if arguments.data is None else datasets.mnist_format(arguments.data)

    from qat.demo import comparison

    print(comparison.compare(data))
