"""Whether a wall is other programs' doing, and not the work's: by their steady load, or by their bursts."""

from collections.abc import Sequence

import numpy as np

from tailcut.measure.analysis.results import CellResult
from tailcut.measure.analysis.stats import Array
from tailcut.measure.records import OthersUse, Provenance, Trial

# Others may use this many CPUs' worth of time, or this share of a large host's, which its daemons stay well under.
_ALLOWED_CPUS = 0.25
_ALLOWED_SHARE = 0.005
# The kernel counts in ticks of 10 ms, so less than this may be rounding.
_LEAST_US = 50_000


def others_cpus(trials: Sequence[Trial]) -> float | None:
    """The mean number of CPUs that other programs kept busy during the trials. None if that wasn't recorded."""
    others = _total(trials)
    return others.cpu_us / others.elapsed_us if others.elapsed_us else None


def is_busy(others: OthersUse, host: Provenance) -> bool:
    # Under a quota the sweep may run on more CPUs than it can fill, and others are welcome to the rest.
    spare = max(0, len(host.cpus) - (host.vcpus or len(host.cpus)))
    allowed = spare + _allowed_cpus(host)
    return others.elapsed_us > 0 and others.cpu_us >= max(_LEAST_US, allowed * others.elapsed_us)


def busy_host_words(cells: Sequence[CellResult], host: Provenance) -> str:
    """What other programs used, if that was too much over the whole series or in any one cell; or else nothing."""
    whole = ("while it ran", [trial for cell in cells for trial in cell.trials])
    for when, trials in (whole, *((f"at density {cell.density}", cell.trials) for cell in cells)):
        if is_busy(_total(trials), host):
            cpus = len(host.cpus) or host.vcpus
            return f"other programs used {others_cpus(trials):.2f} of the sweep's {cpus} CPUs {when}"
    return ""


def waits_behind_bursts(trials: Sequence[Trial], host: Provenance) -> Array | None:
    """For each measured attempt, how many nanoseconds of its wait for a CPU may be due to other programs' bursts.

    A round's burst is what they used in it beyond their median, so half of the rounds have none, and a wall that is in
    every round can't be put down to them. Its samples share it by their waits. None unless the whole host was quiet.
    """
    total, parts, used_us = _total(trials), [], 0
    for trial in trials:
        attempts, others = trial.attempts, trial.facts.others
        numbers, rounds = np.unique(attempts["round"][attempts.measured], return_inverse=True)
        if not others or not 0 < len(numbers) <= len(others.by_round_us):
            return None
        used_ns = np.array(others.by_round_us[-len(numbers) :]) * 1000.0
        waits_ns = np.maximum(attempts["runqueue_ns"][attempts.measured], 0)
        shares = (used_ns - np.median(used_ns)) / np.maximum(np.bincount(rounds, waits_ns), 1)
        parts.append(waits_ns * shares.clip(0, 1)[rounds])
        used_us += sum(others.by_round_us)
    is_quiet = max(total.cpu_us, used_us) < _allowed_cpus(host) * total.elapsed_us
    return np.concatenate(parts) if is_quiet else None


def _allowed_cpus(host: Provenance) -> float:
    return max(_ALLOWED_CPUS, _ALLOWED_SHARE * (host.vcpus or 0))


def _total(trials: Sequence[Trial]) -> OthersUse:
    recorded = [trial.facts.others for trial in trials if trial.facts.others]
    return OthersUse(cpu_us=sum(each.cpu_us for each in recorded), elapsed_us=sum(each.elapsed_us for each in recorded))
