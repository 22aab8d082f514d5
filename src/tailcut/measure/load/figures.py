"""What load, churn and dispatch share: a folder with a summary and every sample, and a table of the summary."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from tailcut.api.errors import InputError
from tailcut.measure.analysis.caveats import FIRM_P99_SAMPLES
from tailcut.measure.analysis.words import printable
from tailcut.measure.records import aggregate, holds_run
from tailcut.measure.records.store import replacing
from tailcut.measure.tables import write_csv

# 1: the first format.
FORMAT_VERSION = 1

_SUMMARY = "summary.json"
_SAMPLES = "samples.csv"


def check_unused(folder: Path) -> None:
    if not (nearest := next(path for path in (folder, *folder.absolute().parents) if path.exists())).is_dir():
        raise InputError(f"{nearest} is a file, not a folder. Choose another --out.")
    if holds_run(folder) or any(os.path.lexists(folder / name) for name in (_SUMMARY, _SAMPLES)):
        raise InputError(f"{folder} already holds results. Choose another --out.")


def save(folder: Path, summary: Mapping[str, Any], samples: Sequence[Mapping[str, object]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / _SAMPLES) as file:
        write_csv(file, samples)
    with replacing(folder / _SUMMARY) as file:
        json.dump({"version": FORMAT_VERSION, **summary}, file, indent=1, allow_nan=False)


def percentiles(name: str, microseconds: Sequence[float]) -> dict[str, float | None]:
    figures = aggregate(microseconds)
    return {f"{name}{at}_us": round(getattr(figures, at), 1) if figures.count else None for at in ("p50", "p99")}


def too_few(cells: Sequence[Mapping[str, Any]]) -> list[str]:
    if all(cell["samples"] >= FIRM_P99_SAMPLES for cell in cells):
        return []
    return [f"Where a row has under {FIRM_P99_SAMPLES} samples, its p99 is just the slowest."]


def print_summary(summary: Mapping[str, Any], headings: Mapping[str, str], console: Console) -> None:
    """Caveats, then each series' figures that `headings` names, then the verdicts. Microseconds are shown as ms."""
    for warning in summary["warnings"]:
        console.print(printable(warning), soft_wrap=True)
    for series in (every := summary.get("series", [summary])):
        if "title" in series:
            console.print(f"\n{printable(series['title'])}", soft_wrap=True)
        table, names = Table(box=None, pad_edge=False), [name for name in headings if name in series["cells"][0]]
        for name in names:
            # In a narrow terminal a heading wraps, and no figure is cut short.
            words = [*headings[name].split(), *(_shown(name, cell[name]) for cell in series["cells"])]
            table.add_column(headings[name], justify="right", min_width=max(map(len, words)))
        for cell in series["cells"]:
            table.add_row(*(_shown(name, cell[name]) for name in names))
        console.print(table, crop=False)
    for series in every:
        console.print(
            "\n" + printable(": ".join(filter(None, [series.get("title"), series["reason"]]))), soft_wrap=True
        )


def _shown(name: str, value: float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if name.endswith("_share"):
        return f"{value:.0%}"
    return f"{value / 1000:.2f}" if name.endswith("_us") else f"{value:g}"
