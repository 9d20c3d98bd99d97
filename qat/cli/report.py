"""Measure what quantizing a model gains in speed and size, and loses in accuracy."""

import argparse

import qat
from qat.cli import flags
from qat.files import require_writable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_data(parser, required=True)
    parser.add_argument(
        "--save_config", metavar="FILE.json", help="the options, with any suggested widths"
    )
    parser.add_argument("--threads", type=int, default=1, help="for the latency (default: 1)")
    parser.add_argument(
        "--format", choices=("text", "json", "html"), default="text", help="to print"
    )
    parser.add_argument(
        "-o", "--output", action="append", default=[], help="also write a .txt, .json or .html file"
    )


def run(arguments: argparse.Namespace) -> None:
    settings = flags.model_settings(arguments) | flags.data_settings(arguments)
    from qat.analysis.reporting import format_of

    for path in arguments.output:
        format_of(path)
        require_writable(path, arguments.config)
    if arguments.save_config:
        require_writable(arguments.save_config, arguments.model, arguments.data, *arguments.output)
    report = qat.report(arguments.model, threads=arguments.threads, **settings)
    for path in arguments.output:
        report.save(path)
    if arguments.save_config:
        config = settings["config"]
        config.with_options(rules=report.rules or config.rules).save(arguments.save_config)
    print(report.formatted(arguments.format))
