"""The flags that several commands share."""

import argparse
import json
from pathlib import Path
from typing import Any

from qat.config import Config, Rule
from qat.preprocessing import RESIZINGS, SAMPLES, Preprocessing

_OPTIONS = ("weight_bits", "activation_bits", "per_channel", "symmetric", "strict")


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def numbers(text: str) -> list[float]:
    return list(map(float, names(text.strip("[]() "))))


def shapes(text: str) -> list[list[int | None]]:
    def size(word: str) -> int | None:
        if word.lower() in ("none", "?", "-1"):
            return None
        if int(word) < 1:
            raise ValueError
        return int(word)

    return [
        [size(word) for word in names(one.strip("[]() ").replace("x", ","))]
        for one in text.split(":")
    ]


def constants(text: str) -> dict[str, Any]:
    pairs = (item.rsplit("=", 1) for item in names(text))
    return {name.strip().removesuffix(":0"): json.loads(value.lower()) for name, value in pairs}


def add_ends(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--inputs", type=names, help="where to start, separated by commas")
    parser.add_argument("--outputs", type=names, help="where to end, separated by commas")


def add_file_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", required=True, metavar="MODEL.tflite")
    parser.add_argument("--integer_io", action="store_true", help="take and return integers")
    parser.add_argument(
        "--packed",
        action=argparse.BooleanOptionalAction,
        help="store weights of up to 4 bits two to a byte (default: only 4-bit ones)",
    )


def wrote(path: str) -> str:
    return f"Wrote {path} ({Path(path).stat().st_size / 1e3:,.0f} kB)"


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a .pb, .pbtxt, .keras or .h5 file, a SavedModel, or a TF1 checkpoint with its .meta",
    )
    add_ends(parser)
    parser.add_argument(
        "--input_shapes", type=shapes, help="such as 1,224,224,3; colons between inputs"
    )
    parser.add_argument("--constants", type=constants, help="for placeholders: is_training=false")
    parser.add_argument("--config", metavar="FILE.json", help="options, which the flags override")
    parser.add_argument(
        "--skip", action="append", default=[], metavar="REGEX", help="keep these layers float"
    )
    parser.add_argument("--weight_bits", type=int, help="2 to 8 (default: 8)")
    parser.add_argument("--activation_bits", type=int, help="2 to 8, or 16 (default: 8)")
    for name, meaning in (
        ("per_channel", "a weight scale for each channel (the default)"),
        ("symmetric", "activations with their zero in the middle"),
        ("strict", "fail if an op stays float"),
    ):
        parser.add_argument(f"--{name}", action=argparse.BooleanOptionalAction, help=meaning)


def model_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    config = Config.load(arguments.config) if arguments.config else Config()
    options = {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    rules = [*(Rule(regex, skip=True) for regex in arguments.skip), *config.rules]
    ends = {
        name: getattr(arguments, name)
        for name in ("inputs", "outputs", "input_shapes", "constants")
    }
    return {"config": config.with_options(rules=rules, **options), **ends}


def add_data(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument(
        "--data", required=required, help="a folder of images, a .npy or a .npz file"
    )
    parser.add_argument(
        "--samples", type=int, default=SAMPLES, help="read at most this many (default: %(default)s)"
    )
    parser.add_argument("--mean", type=numbers, help="subtracted; one number, or one per channel")
    parser.add_argument(
        "--std", type=numbers, help="then divided by. An image's values are 0 to 255"
    )
    parser.add_argument("--resize", choices=RESIZINGS, help="for images of another size")
    parser.add_argument("--bgr", action="store_true", help="the model takes blue, green, red")


def data_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name) for name in ("mean", "std", "resize", "bgr")}
    return {
        "data": arguments.data,
        "preprocessing": Preprocessing(**given),
        "samples": arguments.samples,
    }
