"""Is the wall found in the same place every time? Repeats a sweep, and prints each run's verdict and duration.

    python -m benchmarks.wall [--runs N] [sweep flags]

With no sweep flags it runs the compute loop, unpinned. Exits with 1 unless 19 runs in 20 give the same wall.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

TARGET_S = 45
TARGET_SHARE = 0.95


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--runs", type=int, default=20)
    known, flags = parser.parse_known_args()
    flags = flags or ["--workload", "compute", "--configs", "A"]
    print("tailcut sweep", *flags)
    walls, slowest_s = Counter(), 0.0
    for number in range(1, known.runs + 1):
        with tempfile.TemporaryDirectory() as out:
            began = time.monotonic()
            command = [Path(sys.executable).with_name("tailcut"), "sweep", *flags, "--out", out, "--json"]
            done = subprocess.run(command, capture_output=True, text=True)
            seconds = time.monotonic() - began
        if done.returncode:
            sys.exit(done.stderr)
        report = json.loads(done.stdout)
        verdict, slowest_s = report["verdicts"][0], max(slowest_s, seconds)
        wall = "withheld" if verdict["withheld"] else verdict["wall_density"]
        walls[wall] += 1
        curve = "  ".join(f"{c['density']}: {c['p50_us'] / 1000:.1f}/{c['p99_us'] / 1000:.1f}" for c in report["cells"])
        failed = sum(cell["failed"] for cell in report["cells"])
        print(f"  run {number:>2}: wall {wall}, {seconds:.1f} s, {failed} failed; p50/p99 ms at {curve}", flush=True)
    [(wall, hits)] = walls.most_common(1)
    print(f"Wall at {wall} in {hits} of {known.runs} runs  (target: {TARGET_SHARE:.0%})")
    print(f"Slowest run {slowest_s:.1f} s  (target: under {TARGET_S} s)")
    sys.exit(wall == "withheld" or hits < TARGET_SHARE * known.runs)


if __name__ == "__main__":
    main()
