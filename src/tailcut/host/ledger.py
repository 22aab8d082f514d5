"""Decides whether the host has room for more sandboxes: memory, disk, descriptors and `max_sandboxes`."""

import os
import resource
import time
from collections.abc import Sequence

from tailcut.api.errors import InputError
from tailcut.api.sandboxes import SandboxSpec
from tailcut.host.disk_ledger import DiskLedger
from tailcut.host.table import Column, Table
from tailcut.linux.descriptors import PER_SANDBOX
from tailcut.sandbox.factory import SandboxFactory

_HOST_RESERVE = 0.05
_FRESH_S = 0.05
# Roughly what the kernel spends on a namespace sandbox and its first process, until the next reading shows it.
_STARTING_MB = 4
# More than a sandbox holds, even while it starts or runs a command.
_DESCRIPTORS_EACH = PER_SANDBOX + 6
# The rest are for connections, and for commands in open sandboxes.
_DESCRIPTOR_SHARE = 0.8

NO_DESCRIPTORS = "The host is near its limit of open files (ulimit -n), and each sandbox needs a few descriptors."


class Ledger:
    """What has been promised to sandboxes and jobs, by all of a host's workers. Memory is in MiB.

    A running job has its whole limit reserved, since jobs that start small may all grow at once. An idle or open
    namespace sandbox uses very little, and only needs its limit to be free when it starts. A microVM counts at what
    it holds, which the host's free memory shows, and a share of its limit to grow into. One that can't give memory back
    is reserved at its limit for life. So is every sandbox under an operator's budget, which then takes the place of the
    first rule.
    """

    def __init__(self, factory: SandboxFactory, table: Table) -> None:
        self._factory, self._table = factory, table
        settings = self._settings = factory.settings
        self.disks = DiskLedger(factory, table)
        self._reserve_mb = int(factory.memory.total_mb * _HOST_RESERVE)
        self._share = factory.backend.reserved_share if settings.memory_mb is None else 1.0
        self.budget_mb = settings.memory_mb or factory.memory.total_mb - self._reserve_mb
        self._available_mb = self._free_descriptors = self._launches = 0
        self._read_at = float("-inf")

    @property
    def free_mb(self) -> int:
        """What one more sandbox could be promised now."""
        self._read()
        unpromised_mb = self._available_mb - self._promised_mb()
        return max(0, min(unpromised_mb, self.budget_mb - self._table.total(Column.SANDBOXES_MB)))

    @property
    def largest_mb(self) -> int:
        """The largest `memory_mb` that could ever fit."""
        return self.budget_mb - self._factory.backend.overhead_mb(self.budget_mb)

    def check_possible(self, specs: Sequence[SandboxSpec]) -> None:
        """Raises `InputError` if even an empty host has no room for these together."""
        if self.cost_mb(specs) > self.budget_mb:
            asked = " + ".join(str(spec.memory_mb) for spec in specs)
            raise InputError(f"memory_mb is {asked}, and this host has {self.budget_mb} in all. Ask for less.")
        self.disks.check_possible(specs)

    def shortage(
        self, starting: Sequence[SandboxSpec], job: Sequence[SandboxSpec] = (), disk_mb: int = 0
    ) -> str | None:
        """Why there is no room now to start these sandboxes, and to run a job in those of `job`, if there is none.

        `disk_mb` is how much of the host's disk must be free.
        """
        self._read()
        if starting and len(starting) * _DESCRIPTORS_EACH > self._free_descriptors:
            return NO_DESCRIPTORS
        total = self._table.total
        if starting and total(Column.SANDBOXES) + len(starting) > self._settings.max_sandboxes:
            return f"The host holds its limit of {self._settings.max_sandboxes} sandboxes (max_sandboxes)."
        limits_mb = self.cost_mb(starting)
        needed_mb = max(limits_mb, self._job_cost_mb(job))
        if needed_mb > max(0, self._available_mb - self._promised_mb()) or (
            starting and limits_mb > self.budget_mb - total(Column.SANDBOXES_MB)
        ):
            return f"The sandbox needs {needed_mb} MiB of memory, and {self.free_mb} are free."
        return self.disks.shortage(starting, disk_mb)

    def reserve(self, starting: Sequence[SandboxSpec], job: Sequence[SandboxSpec] = (), disk_mb: int = 0) -> str | None:
        """Reserves what `shortage` asks about, or returns why not. Call `launched` as each start succeeds or fails."""
        if shortage := self.shortage(starting, job, disk_mb):
            return shortage
        available_mb, total = self._available_mb, self._table.total
        self._count(starting, job, 1)
        # Two workers may have seen the same room. Each counts first and checks after, so at least one sees the other.
        if self._table.workers > 1 and (
            total(Column.SANDBOXES) > self._settings.max_sandboxes
            or total(Column.SANDBOXES_MB) > self.budget_mb
            or ((self._job_cost_mb(job) or 0 < self._share < 1) and self._promised_mb() > available_mb)
            or self.disks.is_overbooked(job)
        ):
            self._count(starting, job, -1)
            return "Other work took the last of the host's room."
        self._launches += len(starting)
        return None

    def launched(self) -> None:
        self._launches -= 1

    def remove_sandbox(self, spec: SandboxSpec) -> None:
        self._count([spec], (), -1)

    def count_paused(self, spec: SandboxSpec, sign: int) -> None:
        """A microVM holds no memory between a call with 1 and one with -1."""
        self._table[Column.SANDBOXES_MB] -= sign * self._for_life_mb([spec])

    def remove_job(self, specs: Sequence[SandboxSpec]) -> None:
        self._count((), specs, -1)

    def cost_mb(self, specs: Sequence[SandboxSpec]) -> int:
        """The most that these sandboxes can take."""
        return sum([spec.memory_mb + self._factory.backend.overhead_mb(spec.memory_mb) for spec in specs])

    def read_again(self) -> None:
        """Drops the last reading of free memory and descriptors, which may be 50 ms old."""
        self._read_at = float("-inf")

    def _count(self, sandboxes: Sequence[SandboxSpec], job: Sequence[SandboxSpec], sign: int) -> None:
        if job:
            self._table[Column.JOBS_MB] += sign * self._job_cost_mb(job)
        if count := sign * len(sandboxes):
            self._table[Column.SANDBOXES] += count
            if self._share:
                self._table[Column.SANDBOXES_MB] += sign * self._for_life_mb(sandboxes)
            self._available_mb -= count * _STARTING_MB
            self._free_descriptors -= count * _DESCRIPTORS_EACH
        # Last, so that a worker which sees the disk booked also sees the sandbox that will give it back.
        self.disks.count(sandboxes, job, sign)

    def _read(self) -> None:
        if time.monotonic() - self._read_at < _FRESH_S:
            return
        self._read_at = time.monotonic()
        allowed = int(resource.getrlimit(resource.RLIMIT_NOFILE)[0] * _DESCRIPTOR_SHARE)
        try:
            self._available_mb = self._factory.memory_available_mb() - self._reserve_mb
            # Linux 6.2 and later give the count as the folder's size, which spares a long listing.
            in_use = os.stat("/proc/self/fd").st_size or len(os.listdir("/proc/self/fd"))
        except OSError:
            in_use = allowed
        self._free_descriptors = allowed - in_use - self._launches * _DESCRIPTORS_EACH

    def _promised_mb(self) -> int:
        """Of the host's free memory. A whole limit includes what is held, so it is set against the budget instead."""
        total = self._table.total
        return total(Column.JOBS_MB) + (total(Column.SANDBOXES_MB) if 0 < self._share < 1 else 0)

    def _for_life_mb(self, specs: Sequence[SandboxSpec]) -> int:
        return sum(int(self._share * self.cost_mb([spec])) for spec in specs)

    def _job_cost_mb(self, specs: Sequence[SandboxSpec]) -> int:
        return 0 if self._settings.memory_mb else self.cost_mb(specs)
