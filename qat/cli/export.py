"""Write a frozen, quantized eval graph as an int8 .tflite file."""

import argparse
from pathlib import Path

import qat


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("graph", metavar="FROZEN.pb", help="a .pb or .pbtxt file")
    parser.add_argument("-o", "--output", required=True, metavar="MODEL.tflite")
    parser.add_argument("--inputs", type=_names, help="nodes to start at, separated by commas")
    parser.add_argument("--outputs", type=_names, help="nodes to end at, separated by commas")
    parser.add_argument(
        "--input_range",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="of the network's input, which a contrib checkpoint does not record",
    )
    parser.add_argument("--integer_io", action="store_true", help="take and return int8")


def run(arguments: argparse.Namespace) -> None:
    options = {n: getattr(arguments, n) for n in ("inputs", "outputs", "input_range", "integer_io")}
    if Path(arguments.output).resolve() == Path(arguments.graph).resolve():
        raise qat.QatError("the output would overwrite the frozen graph; name another file")
    qat.export_frozen(arguments.graph, arguments.output, **options)
    print(f"Wrote {arguments.output} ({Path(arguments.output).stat().st_size / 1e6:.2f} MB)")
