"""How many sandboxes are booked into a host's free memory, by the share of its limit that a back end sets aside."""

from types import SimpleNamespace

import pytest

from tailcut.api.sandboxes import SandboxSpec
from tailcut.api.settings import Settings
from tailcut.host.ledger import Ledger
from tailcut.host.table import Table

SPEC = SandboxSpec(memory_mb=1000)


@pytest.fixture
def open_ledger(tmp_path):
    def open_(share, free_mb, **settings):
        """The host has 20,000 MiB, of which it keeps 1,000 for itself."""
        factory = SimpleNamespace(
            settings=Settings(state_dir=tmp_path, **settings),
            memory=SimpleNamespace(total_mb=20_000),
            memory_available_mb=lambda: free_mb,
            owner=SimpleNamespace(folder=tmp_path),
            backend=SimpleNamespace(reserved_share=share, overhead_mb=lambda _: 0, has_disks=False),
        )
        return Ledger(factory, Table())

    return open_


def fill(ledger):
    count = 0
    while ledger.reserve([SPEC]) is None:
        ledger.launched()
        ledger.read_again()
        count += 1
    return count


@pytest.mark.parametrize(
    ("share", "free_mb", "settings", "count"),
    [
        (1.0, 20_000, {}, 19),
        (0.25, 20_000, {}, 73),  # The last needs its whole limit beside the others' quarters.
        (0.25, 10_000, {}, 33),
        (0.25, 1_999, {}, 0),
        (0.25, 20_000, {"memory_mb": 8000}, 8),
    ],
)
def test_what_is_held_and_what_is_set_aside_both_count(open_ledger, share, free_mb, settings, count):
    assert fill(open_ledger(share, free_mb, **settings)) == count


def test_a_pause_and_a_close_each_give_back_what_was_set_aside(open_ledger):
    ledger = open_ledger(0.25, 20_000)
    fill(ledger)
    ledger.count_paused(SPEC, 1)
    ledger.remove_sandbox(SPEC)
    ledger.read_again()
    assert fill(ledger) == 2
