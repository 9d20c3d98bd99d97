"""Run a TF1-era script, with qat as tf.contrib.quantize."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tf2",
        action="store_true",
        help="keep TensorFlow 2's behaviour (the default for the detection API's TF2 scripts)",
    )
    parser.add_argument(
        "--delay",
        type=int,
        metavar="STEPS",
        help="quantize a slim script's clones just before their gradients, with this delay",
    )
    parser.add_argument("script", metavar="SCRIPT_OR_MODULE")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="for the script")


def run(arguments: argparse.Namespace) -> None:
    from qat.integrations.launcher import launch

    launch(arguments.script, arguments.flags, arguments.tf2, arguments.delay)
