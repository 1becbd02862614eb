"""Compiles random programs and compares them with eager. Run it in the root, with PYTHONPATH=tests."""

import argparse
import collections
import json
import sys
from pathlib import Path

from random_programs.sweep import sweep


def seed_range(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def main():
    parser = argparse.ArgumentParser(prog="python -m random_programs", description=__doc__)
    parser.add_argument("seeds", nargs="+", type=seed_range, help="such as 17, or 0-4999")
    parser.add_argument(
        "--results", type=Path, help="verdicts are appended here, and right ones not run again"
    )
    parser.add_argument("--no-shrink", action="store_true", help="show a failing program as it was drawn")
    arguments = parser.parse_args()
    path, seeds = arguments.results, [seed for seeds in arguments.seeds for seed in seeds]
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
    statuses = dict(map(json.loads, path.read_text().splitlines())) if path and path.exists() else {}
    due = [seed for seed in seeds if statuses.get(seed, "failed") == "failed"]
    for seed, verdict in sweep(due, shrinks=not arguments.no_shrink):
        statuses[seed] = verdict.status
        if verdict.status != "right":
            print(f"Seed {seed} {verdict.status}: {verdict.problem}\n", flush=True)
        if path:
            with path.open("a") as log:
                print(json.dumps([seed, verdict.status]), file=log)
    counts = collections.Counter(statuses[seed] for seed in seeds)
    print(", ".join(f"{count} {status}" for status, count in counts.most_common()))
    return int("failed" in counts)


if __name__ == "__main__":
    sys.exit(main())
