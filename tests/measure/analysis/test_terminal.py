import io
import re

import numpy as np
import pytest
from rich.console import Console

from tailcut.measure.analysis import Demand, analyse, print_report
from tailcut.measure.analysis.report import best_of
from tailcut.measure.analysis.sources import open_source
from tailcut.measure.analysis.words import CONFIG_NAMES, roughly, titled
from tailcut.measure.records import Cell
from tailcut.scheduling.placement import LETTERS
from tests.measure.analysis.made import MS, run_of, trial


def printed(report, **options):
    text = io.StringIO()
    print_report(report, Console(file=text, color_system=None), **options)
    return text.getvalue()


def three_configs():
    """On 2 vCPUs, work of 0.1 ms. Past 2, A slows down and S queues; B stops at 2."""
    trials = []
    for config, densities in (("A", (1, 2, 3, 4)), ("B", (1, 2)), ("S", (1, 2, 3, 4))):
        for density in densities:
            order = np.arange(240)
            latency = MS / 10 * (1 + order % density // 2 if config == "S" else max(1, density / 2) + 0 * order)
            service = MS / 10 if config == "S" else latency
            trials.append(trial(Cell(config, density), latency, vcpus=2, service_ns=service))
    return run_of(trials)


def test_three_configs_fit_on_a_screen_and_are_named_in_words():
    text = printed(analyse(three_configs()))
    assert len(text.splitlines()) < 36
    assert len(re.findall("^density ", text, re.MULTILINE)) == 3
    assert "A (unpinned): The wall is at 3 sandboxes (1.50 per vCPU): p50 is 1.50 times the lowest density's" in text
    assert "S (tailcut's scheduler): No wall up to 4 sandboxes (2.00 per vCPU), not counting time in the queue." in text
    assert "Against A, S has 0.50 times the p50 and 2.00 times the p99/p50 at density 4. They also differ at 3." in text
    assert not re.search(r"\bline\b|\bamp\b|\bratio\b", text)


@pytest.mark.parametrize(("slow_share", "figure"), [(1, "p50 is 1.50 times"), (0.1, "p99 is 1.50 times")])
def test_the_verdicts_figure_for_uneven_tasks_is_in_the_table(slow_share, figure):
    task, is_slow = np.arange(600) % 3, np.random.default_rng(0).random(600) < slow_share
    times = {1: MS * (1 + task**3), 2: MS * (1 + task**3) * np.where(is_slow, 1.5, 1)}
    trials = [trial(Cell("A", density), each, task=task, tasks=("a", "b", "c")) for density, each in times.items()]
    text = printed(analyse(run_of(trials)))
    [row] = (line.split() for line in text.splitlines() if line.endswith("<- wall"))
    assert figure in text
    assert row[4:6] == (["1.50", "1.00"] if slow_share == 1 else ["1.00", "1.50"])


def test_verbose_has_the_rest():
    text = printed(analyse(three_configs()), verbose=True)
    for part in ("amp 16", "95% interval", "throughput and causes", "judged on service time", "S over A"):
        assert part in text


def test_what_an_agent_takes_from_the_sweep_is_explained():
    run = three_configs()
    report = analyse(run_of([each for each in run.trials if each.facts.cell.config == "S"]))
    best = best_of(report.runs[0])
    assert (best.density, best.max_running(2)) == (4, None)
    assert "max_running 2, the most commands that run at once. The sweep had 4 sandboxes open" in printed(report)
    best = best_of(analyse(run_of(run.trials[:4])).runs[0])
    assert best.explain(8).endswith("config A (unpinned) and max_running 8, the most commands that run at once.")


def test_capacity_is_rounded():
    text = printed(analyse(three_configs(), demand=Demand(host_vcpus=7)))
    assert "about 252 million rollouts an hour" in text
    assert [roughly(n) for n in (0.5, 36_049, 999_999, 1.234e9)] == ["0.5", "36,000", "1 million", "1.23 billion"]


@pytest.mark.parametrize(
    ("label", "config", "title"),
    [("A+numa, SMT on", "A+numa", "A+numa (unpinned, within a NUMA node), SMT on"), ("mine", "mine", "mine")],
)
def test_titles(label, config, title):
    assert titled(label, config) == title
    assert CONFIG_NAMES.keys() == LETTERS.keys()


def test_the_configs_of_other_peoples_tables_are_not_taken_for_ours(tmp_path):
    (tmp_path / "ab.csv").write_text("config,density,duration_ms\nA,1,5\nB,1,6\n")
    assert not re.search("unpinned|from-sweep", printed(analyse(open_source(tmp_path / "ab.csv"))))
