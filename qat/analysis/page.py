"""A report as one HTML page, with no script and nothing to fetch."""

from collections.abc import Sequence
from typing import Any

import jinja2

ROW_HEIGHT, LANE_WIDTH, MOST_LANES = 26, 13, 14


def _lanes(reads: Sequence[Sequence[int]]) -> list[int]:
    """Each layer's column in the graph. A column is taken until the layer's last reader."""
    last_reader = list(range(len(reads)))
    for index, sources in enumerate(reads):
        for source in sources:
            last_reader[source] = max(last_reader[source], index)
    taken_until: list[int] = []
    lanes: list[int] = []
    for index, last in enumerate(last_reader):
        free = [lane for lane, until in enumerate(taken_until) if until <= index]
        own = [lanes[source] for source in reads[index] if source < index and lanes[source] in free]
        lanes.append(min(own or free or [len(taken_until)]))
        taken_until[lanes[-1] : lanes[-1] + 1] = [last]
    return lanes


def _graph(reads: Sequence[Sequence[int]]) -> dict[str, Any]:
    lanes = _lanes(reads)
    width = LANE_WIDTH * min(1, MOST_LANES / (max(lanes) + 1))
    points = [
        (round(9 + lane * width, 1), (row + 0.5) * ROW_HEIGHT) for row, lane in enumerate(lanes)
    ]
    edges = []
    for (x, y), sources in zip(points, reads, strict=True):
        for from_x, from_y in (points[source] for source in sources):
            bend, middle = y - ROW_HEIGHT, y - ROW_HEIGHT / 2
            edges.append(f"M{from_x} {from_y}V{bend}C{from_x} {middle} {x} {middle} {x} {y}")
    return {"points": points, "edges": "".join(edges), "width": max(points)[0] + 12}


def render(report: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True
    )
    environment.filters["percent"] = lambda share: "" if share is None else f"{share:.1%}"
    layers = report.inspection.layers
    series = {
        "Arithmetic": [layer.share for layer in layers],
        "Error": report.errors,
        "Sensitivity": report.sensitivities,
    }
    return environment.get_template("page.html").render(
        report=report,
        layers=layers,
        series={
            name: (values, max(filter(None, values), default=1)) for name, values in series.items()
        },
        graph=_graph([layer.reads for layer in layers]),
        row_height=ROW_HEIGHT,
    )
