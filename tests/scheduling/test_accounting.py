"""The two rules, against a model of the kernel that runs a command tick by tick, on a quiet host and on a busy one."""

import random
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailcut.api.errors import HostError
from tailcut.sandbox.outcome import outcome_of
from tailcut.scheduling.accounting import (
    RESOLUTION_S,
    Span,
    after_early_wait,
    charge,
    pressure_span,
    sampled_span,
    tighter,
)

TICK_S = 0.01


class Run(NamedTuple):
    ticks: int
    cpu_ticks: int
    others_ticks: int
    longest_thread_ticks: int
    span: Span
    sampled: Span


def simulate(phases, width, load, seed, ticks_per_span):
    """A phase is threads that run together, each a string of ticks: "r" needs a CPU, and "s" sleeps.

    `load` has the share of each CPU that others take. Threads spread over the CPUs, unless load crowds them together.
    """
    source = random.Random(seed)
    ticks = cpu_ticks = others_ticks = 0
    span, sampled, recent = Span(), Span(), []

    def weighted_mean(part):
        weights = [sum(tick[cpu][0] > 0 for tick in recent) for cpu in range(width)]
        times = [sum(part(*tick[cpu]) for tick in recent) for cpu in range(width)]
        return TICK_S * sum(map(int.__mul__, times, weights)) / (sum(weights) or 1)

    def end_span():
        nonlocal span, sampled
        wall_s, cpu_s = TICK_S * len(recent), TICK_S * sum(ran for tick in recent for _, ran in tick)
        some_s = weighted_mean(lambda queued, ran: queued > ran)
        full_s = weighted_mean(lambda queued, ran: queued > 0 and not ran)
        span = span.plus(pressure_span(wall_s, cpu_s, some_s, full_s, width))
        runnable = any(queued for queued, _ in source.choice(recent))
        sampled = sampled.plus(sampled_span(wall_s, cpu_s, width, runnable=runnable))
        recent.clear()

    for phase in phases:
        threads = [list(thread) for thread in phase]
        while threads := [thread for thread in threads if thread]:
            taken = [source.random() < share for share in load[:width]]
            queues = [[] for _ in range(width)]
            sleeping = [thread for thread in threads if thread[0] == "s"]
            for number, thread in enumerate(thread for thread in threads if thread[0] == "r"):
                crowded = taken[number % width] and source.random() < 0.5
                queues[source.randrange(width) if crowded else number % width].append(thread)
            running = [max(queue, key=len) if queue and not taken[cpu] else None for cpu, queue in enumerate(queues)]
            recent.append(
                [(len(queue), int(thread is not None)) for queue, thread in zip(queues, running, strict=True)]
            )
            for thread in (*sleeping, *filter(None, running)):
                thread.pop(0)
            ticks, cpu_ticks = ticks + 1, cpu_ticks + sum(ran for _, ran in recent[-1])
            others_ticks += sum(taken)
            if len(recent) == ticks_per_span:
                end_span()
    if recent:
        end_span()
    longest = max(thread.count("r") for phase in phases for thread in phase)
    return Run(ticks, cpu_ticks, others_ticks, longest, span, sampled)


def charged(run, width, span=None):
    return charge(
        span or run.span,
        elapsed_s=run.ticks * TICK_S,
        cpu_s=run.cpu_ticks * TICK_S,
        cpus=width,
        width=width,
        longest_thread_s=run.longest_thread_ticks * TICK_S,
        others_s=run.others_ticks * TICK_S,
    )


QUIET = [0.0] * 4
loads = st.lists(st.sampled_from([0.0, 0.3, 0.6, 0.9]), min_size=4, max_size=4)
stretches = st.builds(str.__mul__, st.sampled_from("rs"), st.integers(1, 20))
threads = st.lists(stretches, min_size=1, max_size=4).map("".join)
workers = st.integers(1, 20).map("r".__mul__)


@st.composite
def commands(draw, widths=(1, 2, 4)):
    """Threads that outnumber the CPUs don't sleep: their time would hang on the kernel's order, even when quiet."""
    width = draw(st.sampled_from(widths))
    crowd = st.builds(lambda thread, count: [thread] * count * width, workers, st.integers(1, 3))
    phases = draw(st.lists(st.lists(threads, min_size=1, max_size=width) | crowd, min_size=1, max_size=3))
    return phases, width


def quiet_s(phases, width):
    return TICK_S * sum(max(*map(len, phase), sum(thread.count("r") for thread in phase) / width) for phase in phases)


seconds = st.floats(0, 100)


@given(st.builds(Span, *[seconds] * 6), seconds, seconds, seconds, seconds, st.integers(1, 8), st.integers(1, 8))
def test_more_cpu_than_the_limit_allows_is_never_ok_whatever_else_was_measured(
    span, elapsed, excused, others, limit, cpus, width
):
    cpu_s = limit * cpus * 1.001 + 1e-6
    time = charge(span, elapsed_s=elapsed, cpu_s=cpu_s, cpus=cpus, width=width, excused_s=excused, others_s=others)
    assert time.verdict(limit) == "over"


@settings(max_examples=300)
@given(commands(), loads, st.integers(0, 99), st.integers(1, 50))
def test_load_never_puts_a_command_over_a_limit_that_it_keeps_when_quiet(command, load, seed, ticks_per_span):
    phases, width = command
    limit_s = simulate(phases, width, QUIET, seed, ticks_per_span).ticks * TICK_S + RESOLUTION_S + 1e-9
    assert charged(simulate(phases, width, load, seed, ticks_per_span), width).verdict(limit_s) != "over"


@given(commands(widths=[1]), loads, st.integers(0, 99), st.integers(1, 50))
def test_on_one_cpu_the_charge_is_the_quiet_time_exactly(command, load, seed, ticks_per_span):
    time = charged(simulate(*command, load, seed, ticks_per_span), 1)
    assert (time.least_s, time.likely_s) == pytest.approx((quiet_s(*command),) * 2)


@given(commands(), st.integers(1, 50))
def test_on_a_quiet_host_the_charge_is_the_wall_time(command, ticks_per_span):
    run = simulate(*command, QUIET, 0, ticks_per_span)
    for span in (run.span, run.sampled):
        assert charged(run, command[1], span).least_s == pytest.approx(run.ticks * TICK_S)


@settings(max_examples=200)
@given(commands(widths=[1]), loads, st.integers(0, 99), st.integers(1, 10))
def test_an_estimate_from_samples_leaves_room_for_its_error(command, load, seed, ticks_per_span):
    run = simulate(*command, load, seed, ticks_per_span)
    assert charged(run, 1, run.sampled).least_s <= quiet_s(*command) + 1e-9


def test_a_wide_command_whose_steps_may_be_in_series_gets_no_verdict_under_load():
    run = simulate([["r" * 10]] * 15, 2, [0.6] * 4, 0, 10)
    assert charged(run, 2).verdict(1.0) == "unknown"


@given(loads, st.integers(0, 99), st.integers(1, 50))
def test_one_thread_that_load_drives_from_cpu_to_cpu_is_within_its_limit(load, seed, ticks_per_span):
    assert charged(simulate([["r" * 60]], 2, load, seed, ticks_per_span), 2).verdict(0.61) == "within"


def test_a_late_reading_adds_nothing():
    on_time = Span(wall_s=0.8, cpu_s=0.3, asleep_s=0.5)
    late = on_time.plus(Span(wall_s=5.0, asleep_s=5.0))
    assert charge(late, elapsed_s=0.8, cpu_s=0.3, cpus=1, width=1).likely_s == pytest.approx(0.8)


@pytest.mark.parametrize(
    ("exit_code", "facts", "expected"),
    [
        (0, {}, "ok"),
        (0, {"time": "over"}, "timeout"),
        (0, {"time": "unknown"}, HostError),
        (1, {"time": "unknown"}, "failed"),
        (137, {"time": "unknown", "stopped_for": "timeout"}, HostError),
        (0, {"killed_by_host": True}, HostError),
        (0, {"met_memory_limit": True}, "ok"),
        (137, {"met_memory_limit": True}, "out_of_memory"),
        (0, {"stopped_for": "output_limit"}, "output_limit"),
    ],
)
def test_only_the_commands_own_doing_is_an_outcome(exit_code, facts, expected):
    none = dict.fromkeys(["met_memory_limit", "passed_memory_limit", "killed_by_host"], False)
    facts = {"stopped_for": None, "time": "within", **none, **facts}
    if expected is HostError:
        with pytest.raises(HostError):
            outcome_of(exit_code, **facts)
    else:
        assert outcome_of(exit_code, **facts) == expected


@pytest.mark.parametrize("width", [1, 2])
def test_a_wait_for_the_disk_is_excused_once_and_never_in_place_of_work(width):
    def least_s(io_s):
        span = pressure_span(5.0, 1.0, 0.0, 0.0, width, io_s)
        return charge(span, elapsed_s=5.0, cpu_s=1.0, cpus=1, width=width).least_s

    assert [least_s(io_s) for io_s in (0.0, 3.0, 9.0)] == pytest.approx([5.0, 2.0, 1.0])


@given(commands(widths=[1]), loads, st.integers(0, 99), st.floats(0, 1), st.floats(0, 1), st.floats(0, 1))
def test_the_inits_waits_come_off_only_as_far_as_they_held_the_command_up(command, load, seed, held_s, beside, idle):
    """The init also waited during a share of the command's own waits, and of its sleep."""
    run = simulate(*command, load, seed, 10)
    own = run.span.plus(Span(held_s, asleep_s=held_s))
    alone_s = held_s + idle * run.span.asleep_s
    whole = own.plus(Span(wait_s=alone_s, asleep_s=-alone_s))
    facts = {"elapsed_s": own.wall_s, "cpu_s": own.cpu_s, "cpus": 1, "width": 1}
    time = tighter(charge(whole, **facts), charge(own, init_wait_s=held_s + beside * own.wait_s, **facts))
    doubt_s = min(idle * run.span.asleep_s, beside * own.wait_s)
    assert time.least_s == pytest.approx(quiet_s(*command) - doubt_s, abs=1e-6)


def test_a_wait_before_the_start_never_lets_a_sleeper_pass_nor_times_it_out():
    span = after_early_wait(pressure_span(1.5, 0.0, 0.5, 0.5, 1), 0.5)
    time = charge(span, elapsed_s=1.0, cpu_s=0.0, cpus=1, width=1)
    assert [time.verdict(limit_s) for limit_s in (0.4, 0.9, 1.0)] == ["over", "unknown", "within"]


@pytest.mark.parametrize(
    ("wait_s", "io_s", "least_s", "likely_s"),
    [(0.0, 0.0, 1.3, 1.3), (0.1, 0.0, 1.2, 1.3), (20.0, 0.0, 0.9, 1.3), (20.0, 0.3, 0.9, 1.0)],
)
def test_time_blocked_is_in_doubt_as_far_as_there_was_load_and_is_never_excused(wait_s, io_s, least_s, likely_s):
    span = pressure_span(1.3 + wait_s, 0.3, wait_s, wait_s, 1, io_s)
    time = charge(span, elapsed_s=span.wall_s, cpu_s=0.3, cpus=1, width=1, blocked_s=0.4)
    assert (time.least_s, time.likely_s) == pytest.approx((least_s, likely_s))
