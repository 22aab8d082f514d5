"""Others' use of the CPUs, from a made-up /proc, since no test can make the real host quiet."""

import os
import subprocess
import sys

import pytest

from tailcut.measure.sweep.neighbours import NeighbourMeter, others_cpu_us, read_cpu_use

TICK_US = 1_000_000 // os.sysconf("SC_CLK_TCK")
SWEEP = 10


def process(pid, parent, user=0, system=0, *, reaped=0, kernel=False, started=1):
    flags = 0x200040 if kernel else 0x400000
    return pid, f"{pid} (a) \xff 1) S {parent} 0 0 0 -1 {flags} 0 0 0 0 {user} {system} {reaped} 0 20 0 1 0 {started} 0"


def kworker(system=0):
    return process(3, 2, 0, system, kernel=True)


def family(user=0, system=0, reaped=0):
    return [process(SWEEP, 1), process(11, SWEEP), process(12, 11, user, system, reaped=reaped)]


@pytest.fixture
def read(tmp_path_factory):
    def read(processes, user=0, system=0):
        """CPU 0 is the sweep's, and its interrupts and steal rise with its use. CPU 1 is another's, and as busy."""
        proc = tmp_path_factory.mktemp("proc")
        row = f"{user} 0 {system} 0 0 {user} {user} {user} 0 0"
        (proc / "stat").write_text(f"cpu  {row}\ncpu0 {row}\ncpu1 {row}\n")
        (proc / "99").mkdir()  # A process that has just ended.
        for pid, line in processes:
            (proc / str(pid)).mkdir()
            (proc / str(pid) / "stat").write_text(line, "latin-1")
        return read_cpu_use([0], proc, SWEEP)

    return read


CASES = {
    "the sweep and its kernel threads": ([*family(30, 20), kworker(50), process(20, 1)], 30, 70, 0),
    "commands that have ended": ([*family(reaped=90), kworker(), process(20, 1, 90)], 90, 0, 0),
    "own time that the kernel discarded": ([*family(), kworker(), process(20, 1)], 100, 0, 0),
    "a program on other CPUs": ([*family(60), kworker(40), process(20, 1, 100)], 60, 40, 0),
    "a busy loop": ([*family(60), kworker(), process(20, 1, 40)], 100, 0, 40),
    "a program in system calls": ([*family(60), kworker(), process(20, 1, 0, 40)], 60, 40, 40),
    "short programs": ([*family(60), kworker(), process(20, 1, reaped=40)], 100, 0, 40),
    "an id used again": ([*family(60), kworker(), process(21, 1, 40, started=2)], 100, 0, 40),
    "a container, with kernel threads unseen": (family(30, 20), 30, 70, 0),
    "a container, with a busy loop unseen": (family(60), 100, 0, 40),
}


@pytest.mark.parametrize("case", CASES)
def test_only_other_programs_on_the_same_cpus_count(read, case):
    processes, user, system, expected = CASES[case]
    before = read([*family(), kworker(), process(20, 1), process(21, 1, 5000)])
    assert others_cpu_us(before, read(processes, user, system)) == expected * TICK_US


def test_in_a_container_the_samples_account_for_time_that_the_kernel_discarded(read):
    assert others_cpu_us(read(family()), read(family(), 100), reported_us=90 * TICK_US) == 10 * TICK_US


def test_the_real_proc_gives_a_childs_time_to_the_sweep():
    def own_ticks():
        return sum(ticks.total for ticks in read_cpu_use([0]).processes["sweep"].values())

    before = own_ticks()
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.2: pass"], check=True)
    assert (own_ticks() - before) * TICK_US >= 150_000


def test_a_round_has_the_time_of_a_real_program_outside_the_sweep():
    """The shell ends at once, so its child is no descendant of ours."""
    code = "import time\nprint(flush=True); input(); until = time.process_time() + 0.05\n"
    code += "while time.process_time() < until: pass\nprint(flush=True); input()"
    argv = ["sh", "-c", 'exec 3<&0; "$0" -c "$1" <&3 &', sys.executable, code]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as other:
        other.wait()
        other.stdout.readline()
        meter = NeighbourMeter([0])
        meter.begin_round()
        other.stdin.write(b"\n")
        other.stdout.readline()
        meter.end_round(0)
        other.stdin.write(b"\n")
    [used_us] = meter.use.by_round_us
    assert used_us >= 40_000
