"""Gives each layer the weight width at which a size budget costs the least accuracy."""

import heapq
import math
import re
from collections import defaultdict
from dataclasses import replace

from qat.analysis.sensitivity import WIDTHS, Sensitivity
from qat.config import Rule
from qat.errors import QatError
from qat.rewriters.plan import Plan


def _by_path(plan: Plan, found: Sensitivity) -> tuple[dict[str, int], dict[str, dict[int, float]]]:
    """The number of weights, and the error at each width. A rule covers a whole path."""
    kernels: dict[str, dict[str, int]] = defaultdict(dict)
    errors: dict[str, dict[int, float]] = defaultdict(lambda: dict.fromkeys(WIDTHS, 0.0))
    for node in (node for node in plan.nodes if node.key in found.weights):
        weight = re.sub(r"\.\d+$", "", node.key.rpartition("/")[0])  # Once for all its call sites.
        kernels[node.path][weight] = math.prod(node.match.detail.kernel.shape)
        for bits, error in found.weights[node.key].items():
            errors[node.path][bits] += error
    return {path: sum(sizes.values()) for path, sizes in kernels.items()}, errors


def choose(plan: Plan, found: Sensitivity, average_bits: float) -> list[Rule]:
    """Rules to use in place of the plan's own, which they keep in force.

    From the narrowest widths, it always takes the step that removes the most error for its size.
    """
    if not WIDTHS[0] <= average_bits <= WIDTHS[-1]:
        raise QatError(f"average_bits is {average_bits!r}; use a number from 2 to 8")
    sizes, errors = _by_path(plan, found)
    widths = dict.fromkeys(sizes, WIDTHS[0])
    room = (average_bits - WIDTHS[0]) * sum(sizes.values())
    steps = [
        ((errors[path][bits] - errors[path][old]) / ((bits - old) * sizes[path]), path, old, bits)
        for path in sizes
        for old in WIDTHS
        for bits in range(old + 1, WIDTHS.stop)
    ]
    heapq.heapify(available := [step for step in steps if step[2] == WIDTHS[0]])
    later = defaultdict(list)
    for step in steps:
        later[step[1:3]].append(step)
    while available:
        _, path, old, bits = heapq.heappop(available)
        if widths[path] == old and (bits - old) * sizes[path] <= room:
            widths[path], room = bits, room - (bits - old) * sizes[path]
            for step in later[path, bits]:
                heapq.heappush(available, step)
    config = plan.config
    chosen = [
        replace(config.rule_for(path) or Rule(""), regex=f"^{re.escape(path)}$", weight_bits=bits)
        for path, bits in widths.items()
    ]
    others = {id(config.rule_for(row.path)) for row in plan if row.path not in widths}
    return [*chosen, *(rule for rule in config.rules if id(rule) in others)]


def predicted_error(plan: Plan, found: Sensitivity, rules: list[Rule] | None = None) -> float:
    """That of the weights alone, under the plan's own rules or under others."""
    config = plan.config if rules is None else plan.config.with_options(rules=rules)
    return sum(
        errors[config.for_layer(path).weight_bits]
        for path, errors in _by_path(plan, found)[1].items()
    )


def average_bits(plan: Plan, found: Sensitivity) -> float:
    sizes = _by_path(plan, found)[0]
    return sum(
        size * plan.config.for_layer(path).weight_bits for path, size in sizes.items()
    ) / sum(sizes.values())
