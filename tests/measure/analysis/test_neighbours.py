from dataclasses import replace

import numpy as np
import pytest

from tailcut.api.errors import InputError
from tailcut.measure.analysis import Demand, analyse, recommend, render_text, to_json
from tailcut.measure.records import Cell, HostCpu, OthersUse, read_run
from tests.measure.analysis.made import MS, run_of, save, trial


def run_beside(others, *, vcpus=2, cpus=None, seconds=4):
    """A wall at 3. `others` has the CPUs that other programs kept busy at densities 1 to 4."""
    trials = []
    for density, busy in enumerate(others, 1):
        use = None if busy is None else OthersUse(cpu_us=int(busy * seconds * 1e6), elapsed_us=int(seconds * 1e6))
        times = np.full(240, MS * max(2, density))
        trials.append(trial(Cell("A", density), times, vcpus=vcpus, facts={"others": use}))
    return run_of(trials, cpus=tuple(HostCpu(cpu, cpu) for cpu in range(cpus or vcpus)))


@pytest.mark.parametrize(
    ("others", "host", "withheld"),
    [
        ([None] * 4, {}, False),
        ([0.05, 0.2, 0, 0.1], {}, False),
        ([1.3] * 4, {}, True),
        ([0, 0, 0.6, 0], {}, True),
        ([None, None, 1, 1], {}, True),
        ([0.5] * 4, {"vcpus": 192}, False),
        ([2] * 4, {"vcpus": 192}, True),
        ([20] * 4, {"cpus": 64}, False),
        ([63] * 4, {"cpus": 64}, True),
        ([0, 0, 0.5, 0], {"seconds": 0.02}, False),
    ],
)
def test_only_a_busy_host_loses_its_verdict(others, host, withheld):
    report = to_json(analyse(run_beside(others, **host)))
    [verdict] = report["verdicts"]
    assert (verdict["wall_density"], verdict["recommended_density"]) == ((None, None) if withheld else (3, 2))
    assert verdict["withheld"] == withheld == any("was busy" in warning for warning in report["warnings"])
    assert [cell["others_cpus"] for cell in report["cells"]] == pytest.approx(others)


def test_nothing_is_built_on_a_withheld_verdict(tmp_path):
    run = run_beside([0, 0, 0.6, 0])
    report = analyse(run, demand=Demand())
    assert "other programs used 0.60 of the sweep's 2 CPUs at density 3" in report.verdicts[0].reason
    assert not report.capacities
    assert "<-" not in render_text(report)
    with pytest.raises(InputError, match="its host was busy"):
        recommend(save(run, tmp_path))


def test_a_verdict_beside_known_load_can_be_asked_for(tmp_path):
    run = run_beside([1] * 4)
    report = analyse(run, allow_busy_host=True)
    assert report.verdicts[0].wall_density == 3
    assert any("only beside the same load" in warning for warning in report.warnings)
    assert recommend(save(replace(run, plan=replace(run.plan, allow_busy_host=True)), tmp_path)).density == 2


def run_with_tail(*, slow, used_us, waited=True, steady_us=0):
    """At density 2, one sample of each round in `slow` takes 4 ms more than its 7. Others use `used_us` in `slow`."""
    trials = []
    for repeat in range(5):
        late = np.zeros((60, 2), int)
        late[slow, 0] = 4 * MS
        used = np.full(60, steady_us)
        used[slow] += used_us
        for density, extra in ((1, np.zeros(60)), (2, late.ravel()), (3, np.tile([0, 4 * MS, 7 * MS], 60))):
            others = OthersUse(elapsed_us=1_000_000, by_round_us=tuple(used.tolist()))
            columns = {"runqueue_ns": extra * waited, "facts": {"others": others}}
            trials.append(trial(Cell("A", density), 7 * MS + extra, repeat=repeat, vcpus=2, **columns))
    return run_of(trials)


FEW, ALL = slice(0, 60, 10), slice(None)


@pytest.mark.parametrize(
    ("tail", "wall"),
    [
        ({"slow": FEW, "used_us": 5000}, 3),
        ({"slow": FEW, "used_us": 0}, 2),
        ({"slow": FEW, "used_us": 1000}, 2),
        ({"slow": FEW, "used_us": 5000, "waited": False}, 2),
        ({"slow": FEW, "used_us": 0, "steady_us": 4000}, 2),
        ({"slow": FEW, "used_us": 50_000}, 2),
        ({"slow": ALL, "used_us": 4000}, 2),
    ],
    ids=["bursts", "nobody", "small bursts", "no wait", "steady use", "busy on other CPUs", "every round"],
)
def test_a_tail_is_no_wall_only_where_bursts_account_for_it(tmp_path, tail, wall):
    report = to_json(analyse(read_run(save(run_with_tail(**tail), tmp_path))))
    assert report["verdicts"][0]["wall_density"] == wall
    assert report["cells"][1]["p99_us"] == 11_000
    assert any("bursts of other programs" in warning for warning in report["warnings"]) == (wall == 3)
