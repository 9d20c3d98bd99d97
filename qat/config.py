"""The options: frozen and validated."""

import dataclasses
import json
import numbers
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qat.errors import QatError, first_line
from qat.files import write_atomically

WIDE_BITS = 16
_INTEGERS = {
    "weight_bits": range(2, 9),
    "activation_bits": range(2, 9),
    "delay": range(2**62),
    "freeze_bn_delay": range(2**62),
}
_CHOICES = {
    "skip": (False, True),
    "per_channel": (False, True),
    "symmetric": (False, True),
    "learn_ranges": (False, True),
    "hasten_batch_norm": (False, True),
    "strict": (False, True),
    "keep_zeros": (False, True),
    "backend": ("auto", "native", "portable"),
    "gradient_dtype": ("bfloat16", "float32"),
}


def _validate(options: Any) -> None:
    for field in dataclasses.fields(options):
        name, value = field.name, getattr(options, field.name)
        if value is None and field.default is None:
            continue
        if name in _CHOICES and value not in _CHOICES[name]:
            raise QatError(f"{name} is {value!r}; use one of {_CHOICES[name]}")
        is_wide = isinstance(options, Config) and (name, value) == ("activation_bits", WIDE_BITS)
        if name in _INTEGERS and not is_wide:
            allowed = _INTEGERS[name]
            whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
            if not whole or int(value) not in allowed:
                limits = f"from {allowed[0]} to {allowed[-1]}" if allowed[0] else "of 0 or more"
                limits += ", or 16 for the whole model" * (name == "activation_bits")
                raise QatError(f"{name} is {value!r}; use an integer {limits}")
            object.__setattr__(options, name, int(value))


@dataclass(frozen=True)
class Rule:
    """Options for the layers whose path, as the plan prints it, contains a match of `regex`.

    An option left at None keeps the Config's value.
    """

    regex: str
    _: dataclasses.KW_ONLY
    skip: bool = False
    weight_bits: int | None = None
    activation_bits: int | None = None
    per_channel: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.regex, str):
            raise QatError(f"a Rule's regex must be a string, not {self.regex!r}")
        try:
            re.compile(self.regex)
        except re.error as error:
            raise QatError(f"{self.regex!r} is not a regular expression: {error}") from None
        _validate(self)


@dataclass(frozen=True)
class LayerOptions:
    """What the Config and its first matching Rule say about one layer."""

    skip: bool
    weight_bits: int
    activation_bits: int
    per_channel: bool


@dataclass(frozen=True, kw_only=True)
class Config:
    """How to quantize a model. docs/options.md describes each option."""

    weight_bits: int = 8
    activation_bits: int = 8
    per_channel: bool = True
    symmetric: bool = False
    delay: int = 0
    freeze_bn_delay: int | None = None
    learn_ranges: bool = True
    hasten_batch_norm: bool = True
    strict: bool = False
    keep_zeros: bool = True
    backend: str = "auto"
    gradient_dtype: str = "bfloat16"
    rules: Sequence[Rule] = ()

    def __post_init__(self) -> None:
        _validate(self)
        rules = self.rules
        if not isinstance(rules, Sequence) or not all(isinstance(rule, Rule) for rule in rules):
            raise QatError(f"rules is {rules!r}; use a list of qat.Rule")
        object.__setattr__(self, "rules", tuple(rules))
        if self.is_wide and any(rule.activation_bits for rule in rules):
            raise QatError(
                "16-bit activations are for the whole model; remove activation_bits from the rules"
            )
        if self.is_wide and self.backend == "native":
            raise QatError("the native op has no 16-bit activations; leave backend at 'auto'")

    @property
    def is_wide(self) -> bool:
        return self.activation_bits == WIDE_BITS

    def with_options(self, **options: Any) -> "Config":
        known = [field.name for field in dataclasses.fields(self)]
        for name in options.keys() - known:
            raise QatError(f"there is no option {name!r}; the options are {', '.join(known)}")
        return dataclasses.replace(self, **options)

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "rules": [dataclasses.asdict(rule) for rule in self.rules]}

    @classmethod
    def from_dict(cls, options: dict[str, Any]) -> "Config":
        rules = [Rule(**rule) for rule in options.get("rules", ())]
        return cls().with_options(**{**options, "rules": rules})

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, f"{json.dumps(self.to_dict(), indent=1)}\n".encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Config":
        """From a JSON object with any of the options."""
        try:
            options = json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
            if not isinstance(options, dict):
                raise ValueError('it should look like {"weight_bits": 4}')
            return cls.from_dict(options)
        except json.JSONDecodeError as error:
            cure = "it must be plain JSON, without comments or trailing commas"
            raise QatError(f"cannot read the options in {path}: {error}; {cure}") from None
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise QatError(f"cannot read the options in {path}: {first_line(error)}") from None

    def widths(self) -> str:
        """The options that decide the grids, as a text to store and compare."""
        names = ("weight_bits", "activation_bits", "per_channel", "symmetric", "rules")
        options = self.to_dict()
        return json.dumps({name: options[name] for name in names})

    def for_layer(self, path: str) -> LayerOptions:
        rule = self.rule_for(path) or Rule("")
        return LayerOptions(
            rule.skip,
            rule.weight_bits or self.weight_bits,
            rule.activation_bits or self.activation_bits,
            self.per_channel if rule.per_channel is None else rule.per_channel,
        )

    def require_rules_to_match(self, paths: Iterable[str]) -> None:
        paths = list(dict.fromkeys(paths))
        used = {id(self.rule_for(path)) for path in paths}
        for rule in self.rules:
            if id(rule) in used:
                continue
            if any(re.search(rule.regex, path) for path in paths):
                raise QatError(
                    f"the rule {rule.regex!r} has no effect, because earlier rules take every "
                    "layer that it matches; move it up or remove it"
                )
            raise QatError(
                f"the rule {rule.regex!r} matches no layer. Paths look like {paths[:5]}, and "
                "print(qat.plan(model)) lists them all"
            )

    def rule_for(self, path: str) -> Rule | None:
        return next((rule for rule in self.rules if re.search(rule.regex, path)), None)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError(f"{Counter(name for name, _ in pairs).most_common()[0][0]} is given twice")
    return result


def config_from(config: Config | None, options: dict[str, Any]) -> Config:
    if config is not None and not isinstance(config, Config):
        raise QatError(f"config is {config!r}; pass a qat.Config, or options by keyword")
    return (config or Config()).with_options(**options)
