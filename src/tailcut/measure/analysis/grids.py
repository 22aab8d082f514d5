"""The report's tables as text, shared by the terminal and the page."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tailcut.api.wall import GROUP_SIZES, JUDGED_GROUP_SIZE
from tailcut.measure.analysis.caveats import FIRM_P99_SAMPLES
from tailcut.measure.analysis.compare import FIGURES, LEVEL, Comparison, Pair
from tailcut.measure.analysis.overheads import failures_by_task, overheads, turn_times
from tailcut.measure.analysis.results import CellResult, RunResult, Verdict
from tailcut.measure.analysis.stats import Estimate
from tailcut.measure.analysis.words import MISSING, duration, interval, number, size, time_unit

_MOST_FAILURES = 30
_MOST_TURNS = 200


@dataclass(frozen=True, slots=True)
class Entry:
    """One figure of a table, as text. `below` is the figure's interval."""

    text: str
    below: str = ""
    marked: bool = False


@dataclass(frozen=True, slots=True)
class Row:
    """One row of a table. `mark` is "use", "wall" or empty."""

    entries: Sequence[Entry]
    mark: str = ""


@dataclass(frozen=True, slots=True)
class Grid:
    """A table of the report. Columns in `prose` hold words, and the others figures."""

    title: str
    header: Sequence[str]
    rows: Sequence[Row]
    prose: Sequence[str] = ()
    note: str = ""


def study_grid(verdict: Verdict) -> Grid:
    unit, scale = _latency_unit(verdict)
    rows = []
    for cell in verdict.cells:
        shape = cell.latency
        entries = [*_latencies(cell, scale), _figure(shape and shape.tail_ratio)]
        entries += [_figure(shape and shape.amplification.get(group)) for group in GROUP_SIZES]
        rows.append(_row(verdict, cell, [*entries, _count(cell.failed)]))
    header = ["density", "ratio", f"p50 {unit}", f"p99 {unit}", "p99/p50", *(f"amp {n}" for n in GROUP_SIZES), "failed"]
    return Grid("Latency", header, rows)


def brief_grid(verdict: Verdict) -> Grid:
    """The few figures that explain a verdict, without their intervals. Its ratios are those that the rule saw."""
    unit, scale = _latency_unit(verdict)
    slowest = f"slowest of {JUDGED_GROUP_SIZE}/p50"
    header = ["density", "per vCPU", f"p50 {unit}", f"p99 {unit}", "p50/lowest", "p99/p50", slowest, "failed"]
    queues = verdict.basis.startswith("service time")
    rows = []
    for cell in verdict.cells:
        entries = [*_latencies(cell, scale), *_judged_ratios(verdict, cell, [JUDGED_GROUP_SIZE]), _count(cell.failed)]
        running = cell.service_p99 / scale if queues and cell.service_p99 else None
        entries += [Entry(number(running)), _figure(cell.throughput)]
        rows.append(_row(verdict, cell, [Entry(entry.text) for entry in entries]))
    title = f"{verdict.title}. The ratios are of {verdict.basis}." if verdict.basis else verdict.title
    return _without_blanks(Grid(title, [*header, f"p99 running {unit}", "passed/s"], rows))


def judged_grid(verdict: Verdict) -> Grid | None:
    """What the rule saw, where that isn't plain latency."""
    if not verdict.basis or not _lowest_p50(verdict):
        return None
    rows = [_row(verdict, cell, _judged_ratios(verdict, cell, GROUP_SIZES)) for cell in verdict.cells]
    header = ["density", "p50/lowest", "p99/p50", *(f"amp {group}" for group in GROUP_SIZES)]
    return Grid(f"Judged on {verdict.basis}", header, rows)


def cause_grid(verdict: Verdict) -> Grid | None:
    if not any(cell.trials for cell in verdict.cells):
        return None
    columns: dict[str, Callable[[CellResult], Entry]] = {
        "samples": lambda cell: _count(cell.samples),
        "step": lambda cell: Entry(duration(cell.step)),
        "per second": lambda cell: Entry(number(cell.throughput.value if cell.throughput else None)),
        "flipped": lambda cell: _count(cell.flipped),
        "the tail is": lambda cell: Entry(str(cell.cause or MISSING)),
    }
    rows = [_row(verdict, cell, [entry(cell) for entry in columns.values()]) for cell in verdict.cells]
    return _without_blanks(Grid("Throughput and causes", ["density", *columns], rows, prose=["the tail is"]))


def detail_grid(verdict: Verdict) -> Grid | None:
    rows = []
    for cell in verdict.cells:
        extra = overheads(cell.trials)
        texts = [
            *map(duration, (cell.service_p50, cell.service_p99, cell.expected_slowest.get(GROUP_SIZES[-1]))),
            f"{extra.p99_across_repeats.percent:.0f}%" if len(cell.trials) > 1 else MISSING,
            *(duration(times.p50 if times.count else None) for times in (extra.launch, extra.start_skew)),
            *(size(memory.pss_kib) if memory else MISSING for memory in (extra.idle, extra.working)),
        ]
        rows.append(_row(verdict, cell, [Entry(text) for text in texts]))
    header = ["density", "service p50", "service p99", f"mean slowest of {GROUP_SIZES[-1]}", "p99 spread"]
    header += ["launch p50", "start skew p50", "PSS idle", "PSS working"]
    grid = _without_blanks(Grid("Service time, variance, launches and memory", header, rows))
    return grid if len(grid.header) > 1 else None


def turn_grid(run: RunResult, verdict: Verdict) -> Grid | None:
    ends = [verdict.cells[0], verdict.cells[-1]][: len(verdict.cells)]
    times = [turn_times(cell.trials) for cell in ends]
    if not (count := min(map(len, times))):
        return None
    names = run.source.run.plan.workload.turns
    rows = [
        Row(
            [Entry(str(turn + 1)), Entry(f"{names[turn]:.80}" if turn < len(names) else "")]
            + [Entry(duration(time)) for each in times for time in (each[turn].p50, each[turn].p99)]
        )
        for turn in range(min(count, _MOST_TURNS))
    ]
    header = ["turn", "action", *(f"{name} at {cell.density}" for cell in ends for name in ("p50", "p99"))]
    note = f"The first {_MOST_TURNS} turns of {count}." if count > _MOST_TURNS else ""
    return Grid("Time per turn", header, rows, prose=["action"], note=note)


def failure_grid(verdict: Verdict) -> Grid | None:
    kinds = [(cell, *kind, n) for cell in verdict.cells for kind, n in failures_by_task(cell.trials).items()]
    if not kinds:
        return None
    rows = [
        Row([_count(cell.density), Entry(f"{task:.200}" or MISSING), Entry(status.replace("_", " ")), _count(count)])
        for cell, task, status, count in sorted(kinds, key=lambda kind: -kind[3])[:_MOST_FAILURES]
    ]
    note = f"The commonest {_MOST_FAILURES} of {len(kinds):,} kinds." if len(kinds) > _MOST_FAILURES else ""
    return Grid("Failures", ["density", "task", "status", "attempts"], rows, prose=["task", "status"], note=note)


def comparison_grid(comparison: Comparison) -> Grid:
    def entry(pair: Pair, figure: str) -> Entry:
        if not (ratio := pair.ratios.get(figure)):
            return Entry(MISSING)
        text = f"{ratio.value:.2f}x" + "*" * pair.differs(figure)
        return Entry(text, "" if pair.too_few else interval(ratio, level=LEVEL), pair.differs(figure))

    rows = [Row([Entry(pair.densities), *(entry(pair, figure) for figure in FIGURES)]) for pair in comparison.pairs]
    title = f"{comparison.second} over {comparison.first}, with {LEVEL:.0%} intervals (* differs)"
    return _without_blanks(Grid(title, ["density", *FIGURES], rows))


def headline(run: RunResult) -> str:
    """The workload and the host in one line."""
    host = run.source.run.provenance
    parts = [run.source.name, run.source.run.plan.workload.name, host.backend and f"{host.backend} back end"]
    parts += [host.instance_type, host.cpu_model, f"{host.vcpus} vCPUs" if host.vcpus else ""]
    return ", ".join(filter(None, parts))


def _latency_unit(verdict: Verdict) -> tuple[str, float]:
    return time_unit(min((cell.latency.p50.value for cell in verdict.cells if cell.latency), default=0))


def _latencies(cell: CellResult, scale: float) -> list[Entry]:
    """Its sandboxes for each vCPU, p50 and p99."""
    shape = cell.latency
    p99 = _figure(shape and shape.p99, scale)
    if shape and cell.samples is not None and cell.samples < FIRM_P99_SAMPLES:
        p99 = Entry(f"{p99.text}?", p99.below)
    return [Entry(number(cell.ratio)), _figure(shape and shape.p50, scale), p99]


def _lowest_p50(verdict: Verdict) -> Estimate | None:
    return next((cell.judged.p50 for cell in verdict.cells if cell.judged and cell.judged.p50.value), None)


def _judged_ratios(verdict: Verdict, cell: CellResult, groups: Sequence[int]) -> list[Entry]:
    """p50 over the lowest density's, p99 over p50, and the amplification in each size of group."""
    shape, lowest = cell.judged, _lowest_p50(verdict)
    figures = [shape and lowest and shape.p50 / lowest, shape and shape.tail_ratio]
    return [_figure(figure) for figure in (*figures, *(shape and shape.amplification.get(group) for group in groups))]


def _row(verdict: Verdict, cell: CellResult, entries: Sequence[Entry]) -> Row:
    mark = "wall" if cell is verdict.wall else "use" if cell is verdict.recommended else ""
    return Row([_count(cell.density), *entries], mark)


def _figure(estimate: Estimate | None, scale: float = 1) -> Entry:
    return Entry(number(estimate.value / scale), interval(estimate, scale)) if estimate else Entry(MISSING)


def _count(count: int | None) -> Entry:
    return Entry(MISSING if count is None else f"{count:,}")


def _without_blanks(grid: Grid) -> Grid:
    kept = [at for at in range(len(grid.header)) if not at or any(row.entries[at].text != MISSING for row in grid.rows)]
    rows = [Row([row.entries[at] for at in kept], row.mark) for row in grid.rows]
    return Grid(grid.title, [grid.header[at] for at in kept], rows, grid.prose, grid.note)
