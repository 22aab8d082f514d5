"""The values in a run's JSON files.

Stored runs must open in every later release. A new field needs a default, and older releases ignore it. Renaming a
field or changing its meaning needs a new `FORMAT_VERSION`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from tailcut.linux.pin import Pin
from tailcut.measure.records.attempts import Attempts

Count = Annotated[int, Field(ge=0, lt=1 << 63)]
Positive = Annotated[int, Field(ge=1, lt=1 << 31)]


@dataclass(frozen=True, slots=True)
class Cell:
    """One point of the matrix. An axis that is None doesn't apply, or was left as the host had it."""

    config: str
    density: Positive
    memory_mb: Positive | None = None
    working_set_kib: Positive | None = None
    smt: bool | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    """The work that a run measured, with the names of its turns.

    `parameters` is whatever fixes the amount of work, such as iterations or a digest of the task file.
    """

    name: str
    parameters: Mapping[str, Any] = field(default_factory=dict)
    turns: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """What was asked for. `options` is the runner's own, and holds whatever else it needs to resume.

    `allow_busy_host` asks for a verdict even if other programs used the CPUs.
    """

    workload: Workload
    cells: tuple[Cell, ...] = ()
    repeats: Positive = 1
    seed: int = 0
    allow_busy_host: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class HostCpu:
    """One logical CPU and its place in the host. `core` is unique across the host."""

    id: int
    core: int
    package: int = 0
    node: int | None = None
    l3: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Provenance:
    """Where a run was made. `vcpus`, `cpus` and `memory_mb` count only what the sweep could use."""

    vcpus: Positive | None = None
    memory_mb: Count | None = None
    instance_type: str = ""
    cpu_model: str = ""
    architecture: str = ""
    smt: str = ""
    kernel: str = ""
    backend: str = ""
    backend_version: str = ""
    guest_kernel: str = ""
    image: str = ""
    storage: str = ""
    tailcut_version: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    cpus: tuple[HostCpu, ...] = ()


@dataclass(frozen=True, slots=True)
class Memory:
    """One sandbox's memory."""

    rss_kib: Count
    pss_kib: Count
    private_dirty_kib: Count


@dataclass(frozen=True, slots=True, kw_only=True)
class Pressure:
    """How far the kernel's counters rose while the rounds ran. None means that the host has no such counter.

    The stalls are the `some` totals of pressure stall information. `steal_us` is summed over the usable CPUs.
    """

    elapsed_us: Count = 0
    cpu_stall_us: Count | None = None
    memory_stall_us: Count | None = None
    io_stall_us: Count | None = None
    steal_us: Count | None = None
    context_switches: Count | None = None
    major_faults: Count | None = None
    swapped_pages: Count | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class OthersUse:
    """The CPU time that other programs used on the sweep's CPUs, in the `elapsed_us` that measured rounds took.

    `by_round_us` has an entry for each of those rounds. It is finer, but counts their time on any CPU.
    """

    cpu_us: Count = 0
    elapsed_us: Count = 0
    by_round_us: tuple[Count, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class TrialFacts:
    """All that is known of one repeat of one cell, but for its attempts.

    `placement` is by sandbox, and None where that sandbox wasn't pinned. `launch_ns` has one entry for each launch
    that succeeded. `errors` are host faults, and `notes` are caveats for the report. `host_cached_kib` is the host's
    page cache after the last round.
    """

    cell: Cell
    repeat: Count
    vcpus: Positive | None
    started_at: str = ""
    elapsed_ns: Count = 0
    placement: tuple[Pin | None, ...] = ()
    reserved_cpus: tuple[int, ...] = ()
    launch_ns: tuple[Count, ...] = ()
    start_skew_ns: tuple[Count, ...] = ()
    memory_idle: tuple[Memory, ...] = ()
    memory_working: tuple[Memory, ...] = ()
    host_cached_kib: Count | None = None
    pressure: Pressure = Pressure()
    others: OthersUse | None = None
    errors: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Trial:
    """One repeat of one cell: the unit that is stored, and that a kill can lose."""

    facts: TrialFacts
    attempts: Attempts


@dataclass(frozen=True, slots=True)
class Skipped:
    """A cell that wasn't launched. `memory_wall` marks one that wouldn't fit in memory."""

    cell: Cell
    reason: str
    memory_wall: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    """A sweep as it is stored.

    Times are ISO 8601 in UTC. `finished_at` is empty until the whole plan has run. `notes` are caveats.
    """

    plan: Plan
    provenance: Provenance
    started_at: str = ""
    finished_at: str = ""
    notes: tuple[str, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    trials: tuple[Trial, ...] = ()

    def by_cell(self) -> dict[Cell, list[Trial]]:
        """Each cell's trials, in the order of their repeats."""
        cells: dict[Cell, list[Trial]] = {}
        for trial in sorted(self.trials, key=lambda trial: trial.facts.repeat):
            cells.setdefault(trial.facts.cell, []).append(trial)
        return cells
