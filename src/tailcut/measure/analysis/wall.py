"""The rule that finds the wall. It sees only measurements: no density, ratio or count of CPUs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tailcut.api.wall import AMPLIFICATION_LINE, JUDGED_GROUP_SIZE, SLOWDOWN_LINE, TAIL_LINE
from tailcut.measure.analysis.stats import DRAWS, SMALL_GROUP_SIZES, Estimate, Shape

FAILURES = "failures"
SLOWDOWN = "p50"
# Work that takes longer than this many times its CPU time is mostly asleep, and that ratio says little of it.
_CPU_BOUND_STRETCH = 2


@dataclass(frozen=True, slots=True)
class Evidence:
    """What the rule knows of a cell. `share_above(x)` is the share of its samples over x times its median.

    `stretch()` is the shape of each sample's time over its CPU time, where that was recorded. `undisturbed()` is the
    same cell less the waits that other programs' bursts may have caused, where those were.
    """

    shape: Shape | None
    failure_share: Estimate | None = None
    share_above: Callable[[float], Estimate] | None = None
    count: int = 0
    stretch: Callable[[], Shape | None] = lambda: None
    undisturbed: Callable[[], "Evidence | None"] = lambda: None


@dataclass(frozen=True, slots=True)
class Crossing:
    """A figure beyond its line. It is `certain` if neither chance nor other programs' bursts can explain that."""

    figure: str
    value: float
    line: float
    certain: bool
    by_bursts: bool = False

    def __str__(self) -> str:
        if self.figure == FAILURES:
            return f"{self.value:.1%} of attempts fail, against {self.line:.1%} at the lowest density"
        if self.figure == SLOWDOWN:
            return f"p50 is {self.value:.2f} times the lowest density's, where {self.line:.2f} is allowed"
        group_size = self.figure.partition("(")[2].rstrip(")")
        slow = f"the slowest of {group_size}" if group_size else "p99"
        return f"{slow} is {self.value:.2f} times p50, where {self.line:.2f} is allowed"


class Rule:
    """The lines, as set by the cell of lowest density."""

    def __init__(self, base: Evidence) -> None:
        self._base = base
        self.lines = {"p99/p50": TAIL_LINE, f"amplification({JUDGED_GROUP_SIZE})": AMPLIFICATION_LINE}
        self.noise: list[Crossing] = []
        values = _figures(base.shape)
        for name, line in list(self.lines.items()):
            if name in values and values[name].value > line:
                self.noise.append(Crossing(name, values[name].value, line, certain=True))
                self.lines[name] = line * values[name].value
        # Stalls can lift the scaled lines over a real wall, but they seldom reach the slowest of a small group.
        # On a quiet host these lines would add nothing: what crosses them has crossed p99/p50 already.
        for name in (f"amplification({size})" for size in SMALL_GROUP_SIZES):
            if self.noise and name in values:
                self.lines[name] = TAIL_LINE * values[name].value
        self._base_shares = {name: base.share_above(line) for name, line in self.lines.items() if base.share_above}

    def crossings(self, cell: Evidence) -> list[Crossing]:
        found = self._crossings(cell)
        if not any(crossing.certain for crossing in found) or not (undisturbed := cell.undisturbed()):
            return found
        # With every CPU taken, a daemon's 1% of a CPU is all in the slowest 1% of samples.
        standing = {crossing.figure for crossing in self._crossings(undisturbed) if crossing.certain}
        return [
            replace(each, certain=False, by_bursts=True) if each.certain and each.figure not in standing else each
            for each in found
        ]

    def _crossings(self, cell: Evidence) -> list[Crossing]:
        found = []
        if cell.shape and self._base.shape and self._base.shape.p50.value:
            slowdown = cell.shape.p50 / self._base.shape.p50
            if slowdown.value > SLOWDOWN_LINE:
                certain = slowdown.low > SLOWDOWN_LINE or self._is_stretched(cell)
                found.append(Crossing(SLOWDOWN, slowdown.value, SLOWDOWN_LINE, certain))
        for name, figure in _figures(cell.shape).items():
            if (line := self.lines.get(name)) and figure.value > line:
                certain = figure.low > line
                if certain and cell.share_above and name in self._base_shares:
                    # The base cell may have stayed under the line by luck, so this one must also be worse than it.
                    certain = self._exceeds(cell.share_above(line), self._base_shares[name])
                found.append(Crossing(name, figure.value, line, certain or self._has_stretched_tail(cell)))
        share, usual = cell.failure_share, self._base.failure_share
        if share and usual and share.value > usual.value:
            found.append(Crossing(FAILURES, share.value, usual.value, self._exceeds(share, usual)))
        return found

    def _is_stretched(self, cell: Evidence) -> bool:
        """A CPU whose speed drifts widens the interval of p50, but cancels out of time over CPU time."""
        stretch, usual = cell.stretch(), self._base.stretch()
        return bool(stretch and usual and usual.p50.value and (stretch.p50 / usual.p50).low > SLOWDOWN_LINE)

    def _has_stretched_tail(self, cell: Evidence) -> bool:
        """Likewise for the tail, by the smallest group, which stalls seldom reach."""
        stretch, usual, size = cell.stretch(), self._base.stretch(), min(SMALL_GROUP_SIZES)
        if not (stretch and usual and stretch.tail_ratio and usual.tail_ratio) or usual.p50.value > _CPU_BOUND_STRETCH:
            return False
        return (stretch.amplification[size] / usual.amplification[size]).low > TAIL_LINE

    def _exceeds(self, share: Estimate, usual: Estimate) -> bool:
        if usual.draws is not None:
            # Resampling never finds what the base cell didn't see. Half an event (Jeffreys' prior) allows for it.
            unseen = np.random.default_rng(0).gamma(0.5, size=DRAWS) / self._base.count
            usual = Estimate(usual.value, usual.draws + unseen)
        return (share - usual).low > 0


def find_wall(crossings: Sequence[Sequence[Crossing]]) -> int | None:
    """The index of the first cell that is certainly beyond a line, and has every denser cell beyond a line too."""
    wall = None
    for index in reversed(range(len(crossings))):
        if not crossings[index]:
            break
        if any(crossing.certain for crossing in crossings[index]):
            wall = index
    return wall


def _figures(shape: Shape | None) -> dict[str, Estimate]:
    if not shape or not shape.tail_ratio:
        return {}
    largest_first = sorted(shape.amplification.items(), reverse=True)
    return {"p99/p50": shape.tail_ratio} | {f"amplification({size})": figure for size, figure in largest_first}
