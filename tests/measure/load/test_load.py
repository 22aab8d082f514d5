import csv
import json
import random
from pathlib import Path

import pytest
from rich.console import Console

from benchmarks.differential import CORES, busy_loops
from tailcut.measure.load.figures import print_summary
from tailcut.measure.load.rollouts import Rollout
from tailcut.measure.load.sweep import HEADINGS
from tailcut.measure.load.verdict import Judge, Level
from tests.server.agents import serving
from tests.support import tailcut


def rollouts(*, cpu_ms=100, sleep_ms=0, launch_ms=1, queue_ms=0, model_ms=0, place_ms=0, status="ok"):
    """Those of a host whose speed varies by a few percent."""
    source, made = random.Random(0), []
    for number in range(60):
        running_us = 1000 * (cpu_ms + sleep_ms) * source.uniform(0.98, 1.02)
        waits = {"launch_us": launch_ms, "queue_us": queue_ms, "model_us": model_ms, "wait_us": place_ms}
        waits = {name: 1000 * ms for name, ms in waits.items()}
        times = {"latency_us": running_us + sum(waits.values()), "running_us": running_us, "cpu_us": 1000 * cpu_ms}
        made.append(
            Rollout(
                arrival_us=number * 1e5, task="", status=status, service_us=0, destroy_us=0, alive=1, **times, **waits
            )
        )
    return made


@pytest.mark.parametrize(
    ("alone", "loaded", "cause"),
    [
        ({}, {}, None),
        ({}, {"queue_ms": 100}, "cpu"),
        ({}, {"queue_ms": 100, "model_ms": 10_000}, None),
        ({"cpu_ms": 1, "launch_ms": 5}, {"launch_ms": 12}, "overhead"),
        ({"cpu_ms": 1, "launch_ms": 5}, {"queue_ms": 7}, "overhead"),
        ({}, {"sleep_ms": 100}, "work"),
        ({"cpu_ms": 1, "sleep_ms": 100}, {"place_ms": 100}, "places"),
        ({}, {"status": "out_of_memory"}, "failures"),
    ],
)
def test_a_wall_gets_the_cause_that_was_planted(alone, loaded, cause):
    levels = [Level(2, False, rollouts(**alone)), Level(4, False, rollouts(**alone | loaded))]
    verdict = Judge(rollouts(**alone), vcpus=2).verdict(levels)
    assert (verdict["cause"], verdict["wall"], verdict["recommended"]) == ((cause, 4, 2) if cause else (None, None, 4))


@pytest.mark.parametrize(("cpu_ms", "cause"), [(100, "cpu"), (20, "work")])
def test_unscheduled_work_that_slows_on_full_cpus_is_waiting_for_them(cpu_ms, cause):
    alone, loaded = (rollouts(cpu_ms=cpu_ms, sleep_ms=ms - cpu_ms) for ms in (100, 200))
    assert Judge(alone, vcpus=2, is_scheduled=False).verdict([Level(4, False, loaded)])["cause"] == cause


def test_a_narrow_terminal_cuts_no_figure_short():
    cell = dict.fromkeys(HEADINGS, 123456789.0)
    console = Console(width=60, record=True)
    print_summary({"warnings": [], "cells": [cell], "reason": ""}, HEADINGS, console)
    assert "123456.79" in (text := console.export_text()) and "…" not in text


def load(*flags):
    return json.loads(tailcut("load", *flags, "--json").stdout)


def test_each_storage_is_a_series_of_fresh_sandboxes(tmp_path):
    flags = "--command", "test ! -e used && touch used", "--live", 2, "--duration", 0.1
    summary = load(*flags, "--storage", f"memory,{tmp_path}", "--configs", "a", "--out", "out")
    assert [(each["config"], each["storage"]) for each in summary["series"]] == [("A", "memory"), ("A", str(tmp_path))]
    assert all(cell["samples"] >= 20 and not cell["failed"] for each in summary["series"] for cell in each["cells"])
    assert {row["load"] for row in csv.DictReader(Path("out/samples.csv").read_text().splitlines())} == {"0", "2"}
    assert (tmp_path / "tailcut").is_dir() and "live rollouts per vCPU" in Path("out/plot.svg").read_text()


def test_what_the_machine_lacks_is_said_once_for_all_series():
    flags = "--command", "true", "--live", 1, "--duration", 0.1, "--configs", "A,S", "--allow-busy-host"
    assert tailcut("load", *flags).stderr.count("tailcut: Using the ") == 1


def test_an_agent_takes_episodes_at_each_wait_and_is_left_idle():
    turn = {"role": "assistant", "content": "```bash\ntouch made\n```"}
    Path("one.json").write_text(json.dumps([turn, {"role": "user", "content": "<returncode>0</returncode>"}]))
    flags = "--trajectory", "one.json", "--verify-command", "test -e made", "--live", 10, "--duration", 0.1
    with serving() as agent:
        quick, slow = load(*flags, "--url", agent.url, "--model-waits", "0, uniform:500ms,600ms")["series"]
        assert agent.get("/v1/sandboxes").json()["sandboxes"] == []
    assert (quick["model_wait"], slow["model_wait"]) == ("0", "uniform:500ms,600ms")
    assert (slow["cells"][0]["failed"], slow["cells"][0]["p50_us"] > 500_000) == (0, True)


@pytest.mark.parametrize("flags", [("--workload", "sandbox", "--resident-kib", 64, "--steps", 2), ()])
def test_loops_and_jobs_run_and_a_busy_host_gives_no_verdict(flags):
    with busy_loops(CORES):
        [series] = load(*flags, "--rates", 40, "--duration", 0.1)["series"]
    assert [(cell["samples"], cell["failed"]) for cell in series["cells"]] == [(20, 0)]
    assert (series["wall"], series["recommended"], series["reason"][:10]) == (None, None, "No verdict")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--rates", 1, "--live", 1), "drop the other"),
        (("--storage", "absent"), "is no folder"),
        (("--model-waits", "1s", "--command", "true"), "No workload takes"),
        (("--url", "127.0.0.1:1", "--configs", "A"), "its own config"),
        (("--command", "false"), "No rollout passes"),
    ],
)
def test_what_cannot_be_swept_is_refused(flags, said):
    assert said in tailcut("load", *flags, status=2).stderr
