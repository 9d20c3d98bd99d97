"""List the ops that qat quantizes."""

import argparse

import qat


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(arguments: argparse.Namespace) -> None:
    print(qat.ops())
