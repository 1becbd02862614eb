"""Compiles random programs and compares them with eager. Run it in the root, with PYTHONPATH=tests."""

import argparse
import collections
import json
import os
import sys
import time
from pathlib import Path

from random_programs.judge import Verdict
from random_programs.kernels import KINDS
from random_programs.sweep import report, shrunk, sweep


def seed_range(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m random_programs", description=__doc__)
    parser.add_argument("seeds", nargs="+", type=seed_range, help="such as 17, or 0-4999")
    parser.add_argument(
        "--results", type=Path, help="verdicts are appended here, and only failed seeds are run again"
    )
    parser.add_argument("--device", default="cpu", help="of both eager and compiled code")
    parser.add_argument("--processes", type=int, default=os.cpu_count(), help="by default one for each core")
    parser.add_argument(
        "--shrink-seconds", type=float, default=120, help="for all failures together, after the last seed"
    )
    return parser.parse_args()


def earlier_verdicts(path):
    records = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return {record.pop("seed"): Verdict(**record) for record in records}


def summary(verdicts):
    statuses = collections.Counter(verdict.status for verdict in verdicts)
    kinds = collections.Counter(kind for verdict in verdicts for kind in verdict.kernels)
    lines = [f"  {kinds[kind]:5} {kind}" for kind in KINDS]
    counts = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
    return "\n".join(["Programs that ran each kind of kernel:", *lines, counts])


def main():
    arguments, start = parse_arguments(), time.monotonic()
    path, seeds = arguments.results, list(dict.fromkeys(seed for seeds in arguments.seeds for seed in seeds))
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
    verdicts, failures = earlier_verdicts(path) if path else {}, []
    due = [seed for seed in seeds if seed not in verdicts or verdicts[seed].status == "failed"]
    for seed, program, verdict in sweep(due, arguments.processes, arguments.device):
        verdicts[seed] = verdict
        if verdict.status != "right":
            print(report(seed, program, verdict), flush=True)
        if verdict.status == "failed":
            failures.append((seed, program, verdict))
        if path:
            with path.open("a") as log:
                print(json.dumps({"seed": seed, **verdict._asdict()}), file=log)
    wall, used = time.monotonic() - start, sum(os.times()[:4])
    print(f"Ran {len(due)} programs in {wall:.0f} s, with {used:.0f} s of processor time.\n", flush=True)
    if arguments.shrink_seconds:
        for failure in shrunk(failures, arguments.shrink_seconds):
            print("Shrunk:", report(*failure), flush=True)
    print(summary([verdicts[seed] for seed in seeds]))
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
