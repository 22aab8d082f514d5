"""The report for a terminal: caveats, then tables, then verdicts."""

import io

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from tailcut.measure.analysis import grids
from tailcut.measure.analysis.grids import Grid
from tailcut.measure.analysis.report import Report, best_of
from tailcut.measure.analysis.words import printable

_MARK_STYLES = {"use": "green", "wall": "red", "": ""}
_BRIEF_KEY = "Density is sandboxes at once, p50 and p99 their latency, ? too few samples. --verbose shows the rest."
_VERBOSE_KEY = (
    "Beneath a figure is its 95% interval. Ratio is sandboxes per vCPU. amp G is the median slowest of G, over p50."
)


def print_report(report: Report, console: Console, *, verbose: bool = False) -> None:
    """One table for each config, a short comparison and the verdict. `verbose` adds intervals and the other tables."""

    def say(text: str = "", style: str = "") -> None:
        console.print(Text(printable(text), style), soft_wrap=True)

    if report.warnings:
        say("Caveats", "bold yellow")
        for warning in report.warnings:
            say(f"- {warning}")
        say()
    for run in report.runs:
        say(grids.headline(run), "bold")
        say()
        for verdict in run.verdicts:
            if not verbose:
                brief = grids.brief_grid(verdict)
                _print_grid(console, brief, brief.title)
                continue
            for grid in filter(
                None, (grids.study_grid(verdict), grids.judged_grid(verdict), grids.cause_grid(verdict))
            ):
                _print_grid(console, grid, f"{verdict.title}: {grid.title[0].lower()}{grid.title[1:]}")
    if report.verdicts:
        say(_VERBOSE_KEY if verbose else _BRIEF_KEY, "dim")
        say()
    for comparison in report.comparisons:
        if verbose and (grid := grids.comparison_grid(comparison)).rows:
            _print_grid(console, grid, grid.title)
        say(comparison.summary if verbose else comparison.brief)
        if verbose or comparison is report.comparisons[-1]:
            say()
    if report.capacities:
        say("Capacity", "bold")
        for run, capacity in report.capacities:
            say(f"{report.name(run, capacity.label)}: {capacity.summary}")
        say()
    say("Verdict", "bold")
    for run in report.runs:
        for verdict in run.verdicts:
            say(f"{report.name(run, verdict.title)}: {verdict.reason}")
        if not run.verdicts:
            say("No cell was measured.")
        if (best := best_of(run)) and all(best.reason != verdict.reason for verdict in run.verdicts):
            say(best.reason)
        if best and best.vcpus and run.source.lockstep:
            say(f"On such a host, tailcut serve {best.explain(best.vcpus)}")


def render_text(report: Report) -> str:
    """The verbose report, as plain text."""
    text = io.StringIO()
    print_report(report, Console(file=text, color_system=None), verbose=True)
    return text.getvalue()


def _print_grid(console: Console, grid: Grid, title: str) -> None:
    """Not a Rich table, which cuts figures short to fit a narrow terminal or a pipe."""
    lines = [([*grid.header, ""], "bold")]
    for row in grid.rows:
        texts = [printable(entry.text) for entry in row.entries]
        lines.append(([*texts, f"<- {row.mark}" if row.mark and not grid.prose else ""], _MARK_STYLES[row.mark]))
        if any(entry.below for entry in row.entries):
            lines.append(([*(entry.below for entry in row.entries), ""], "dim"))
    widths = [max(cell_len(texts[at]) for texts, _ in lines) for at in range(len(grid.header) + 1)]
    left = [*(name in grid.prose for name in grid.header), True]
    console.print(Text(printable(title)), soft_wrap=True)
    for texts, style in lines:
        padded = [t.ljust(w) if prose else t.rjust(w) for t, w, prose in zip(texts, widths, left, strict=True)]
        console.print(Text("  ".join(padded).rstrip(), style), soft_wrap=True)
    console.print()
