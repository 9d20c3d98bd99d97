"""The op table as text. docs/ops.md holds a copy, which a test keeps current."""

from qat.rewriters.plan import as_table
from qat.rewriters.table import KINDS


def supported_ops() -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [("Op", "Output scale", "16-bit", "Notes")]
    for name, kind in KINDS.items():
        rows.append(
            (name.replace("_", " "), kind.scale.value, "yes" if kind.int16 else "no", kind.about)
        )
    return rows


def as_text() -> str:
    return as_table(supported_ops())


def as_markdown() -> str:
    head, *rows = supported_ops()
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))
