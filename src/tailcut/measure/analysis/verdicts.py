"""A run's verdicts, each in a plain sentence."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tailcut.measure.analysis.causes import CAUSES
from tailcut.measure.analysis.caveats import run_caveats
from tailcut.measure.analysis.measure import Series, judge_summaries
from tailcut.measure.analysis.neighbours import busy_host_words
from tailcut.measure.analysis.results import CellResult, RunResult, Source, Verdict
from tailcut.measure.analysis.wall import Rule, find_wall
from tailcut.measure.analysis.words import label, listed, titled
from tailcut.measure.records import Cell, Run


def judge(source: Source, *, allow_busy_host: bool = False) -> RunResult:
    """A verdict for each series of densities, and the caveats."""
    run, trials = source.run, source.run.by_cell()
    cells = [*trials, *(summary.cell for summary in source.summaries)]
    everything = [*cells, *(skipped.cell for skipped in run.skipped)]
    verdicts = []
    for key in sorted({_series_of(cell) for cell in cells}, key=_order):
        if source.summaries:
            summaries = [summary for summary in source.summaries if _series_of(summary.cell) == key]
            results, rule = judge_summaries(summaries, has_densities=source.has_densities)
            basis, warnings = "", []
        else:
            series = Series(source, {cell: found for cell, found in trials.items() if _series_of(cell) == key})
            results, rule, basis, warnings = series.cells, series.rule, series.basis, series.warnings
        verdict = _verdict(label(key, everything), results, rule, basis, warnings, _memory_wall(run, key))
        if busy := busy_host_words(results, run.provenance):
            verdict = _on_busy_host(verdict, busy, allowed=allow_busy_host or run.plan.allow_busy_host)
        # In other people's tables, A and B may be anything.
        if source.lockstep or run.provenance.backend:
            verdict = replace(verdict, title=titled(verdict.label, key.config))
        verdicts.append(verdict)
    return RunResult(source=source, verdicts=verdicts, warnings=run_caveats(source, verdicts, everything))


def is_past_wall(run: Run, cell: Cell) -> bool:
    """True if the cell is certainly beyond a line, when set against the lowest density of its kind in the run."""
    trials = {other: found for other, found in run.by_cell().items() if _series_of(other) == _series_of(cell)}
    lowest = min(trials, key=lambda other: other.density)
    result = Series(Source(run=run), {lowest: trials[lowest], cell: trials[cell]}).cells[-1]
    return any(crossing.certain for crossing in result.crossings)


def _series_of(cell: Cell) -> Cell:
    return replace(cell, density=1)


def _order(cell: Cell) -> tuple[object, ...]:
    return cell.config, cell.memory_mb or 0, cell.working_set_kib or 0, bool(cell.smt), cell.smt is None


def _memory_wall(run: Run, key: Cell) -> int | None:
    unfit = (skipped.cell for skipped in run.skipped if skipped.memory_wall)
    return min((cell.density for cell in unfit if _series_of(cell) == key), default=None)


def _verdict(
    name: str, cells: Sequence[CellResult], rule: Rule, basis: str, warnings: Iterable[str], memory_wall: int | None
) -> Verdict:
    tried = [cell for cell in cells if cell.samples != 0 or cell.failed]
    index = find_wall([cell.crossings for cell in tried])
    wall = None if index is None else tried[index]
    usable = [cell for cell in tried[:index] if cell.latency and (not cell.statuses or "ok" in cell.statuses)]
    recommended = usable[-1] if usable and usable[-1].density else None
    queues = basis.startswith("service time")
    if cells[0].density is None:
        reason = "The data has no densities, so it is one cell and can't show a wall."
    elif not recommended:
        reason = "No attempt succeeded, so there is nothing to recommend. Fix the workload and sweep again."
    elif wall:
        reason = f"The wall is at {wall.place}: {_grounds(wall)}. Use {recommended.place}."
    elif len(tried) == 1:
        reason = f"Only {recommended.place} ran, and one density can't show a wall. Sweep more densities."
    else:
        reason = f"No wall up to {recommended.place}{', not counting time in the queue' if queues else ''}."
        if not memory_wall:
            reason += f" Use {recommended.density}, or sweep higher."
    return Verdict(
        label=name,
        title=name,
        cells=cells,
        wall=wall,
        recommended=recommended,
        reason=reason + _memory_wall_words(memory_wall),
        lines=rule.lines,
        basis=basis,
        memory_wall_density=memory_wall,
        warnings=[*warnings, *(_doubts(tried[:index], rule) if len(tried) > 1 else ())],
    )


def _on_busy_host(verdict: Verdict, busy: str, *, allowed: bool) -> Verdict:
    if allowed:
        caveat = f"The host was busy: {busy}. The verdict holds only beside the same load."
        return replace(verdict, warnings=[caveat, *verdict.warnings])
    reason = (
        f"No verdict, because the host was busy: {busy}. Stop them and sweep again, or pass --allow-busy-host to "
        f"`tailcut sweep` or `tailcut report`.{_memory_wall_words(verdict.memory_wall_density)}"
    )
    if all(cell.statuses and "ok" not in cell.statuses for cell in verdict.cells):
        reason = verdict.reason  # Work that never succeeds is the first thing to mend.
    caveat = f"The host was busy: {busy}. The figures show that load as well as the work."
    return replace(verdict, wall=None, recommended=None, withheld=True, reason=reason, warnings=[caveat])


def _memory_wall_words(density: int | None) -> str:
    return f" {density} sandboxes don't fit in memory: that is the memory wall." if density else ""


def _grounds(wall: CellResult) -> str:
    grounds = next(str(crossing) for crossing in wall.crossings if crossing.certain)
    # Only config S queues, and it is judged on service time, which leaves the queue out.
    if wall.cause and wall.cause.name not in ("flat", "blocked", "queue"):
        grounds += f". The main cause is {CAUSES[wall.cause.name]}"
    return grounds


def _doubts(before_wall: Sequence[CellResult], rule: Rule) -> Iterable[str]:
    if rule.noise:
        yield (
            f"The host is noisy, or the work uneven: even at the lowest density {rule.noise[0]}. "
            "Denser cells are allowed that much more."
        )
    certain = [cell for cell in before_wall if any(crossing.certain for crossing in cell.crossings)]
    if certain:
        yield (
            f"Density {listed(str(cell.density) for cell in certain)} crossed a line for the wall but a denser cell "
            "didn't, so that isn't a wall. Something else may have been running."
        )
    if before_wall and (last := before_wall[-1]).crossings:
        if by_bursts := [crossing for crossing in last.crossings if crossing.by_bursts]:
            yield (
                f"At density {last.density}, {by_bursts[0]}, but short bursts of other programs could explain it. "
                "For the flattest tail, leave them a CPU."
            )
        else:
            crossing = last.crossings[0]
            yield f"At density {last.density}, {crossing}, but chance could explain it. More repeats would tell."
