"""The Markdown tables that suites share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

Results = dict[str, Any]


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def figures(title: str, cases: Results) -> str:
    def texts(row: Results) -> str:
        return ", ".join(f"{key.replace('_', ' ')} {value:.3g}" for key, value in row.items())

    return table([title, "figures"], [[case, texts(row)] for case, row in cases.items()])


def against_inductor(title: str, cases: Results, keys: dict[str, str], digits: int) -> str:
    header, rows = [title], [[case] for case in cases]
    for key, label in keys.items():
        header += [f"Inductor, {label}", f"disc, {label}", "ratio"]
        for line, row in zip(rows, cases.values(), strict=True):
            theirs, ours = row["inductor"][key], row["disc"][key]
            line += [f"{theirs:.{digits}f}", f"{ours:.{digits}f}", f"{ours / theirs:.2f}"]
    return table(header, rows)
