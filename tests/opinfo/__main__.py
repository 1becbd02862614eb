"""Sweeps PyTorch's OpInfo entries through torch.compile(backend="disc") and compares with eager."""

import argparse
import collections
import dataclasses
import fnmatch
import gc
import json
import logging
import multiprocessing
import os
import sys
import time
from pathlib import Path

import torch
from tqdm import tqdm

from opinfo import table
from opinfo.judge import Verdict, judge
from opinfo.sweeps import ENTRIES, SWEEPS
from support import poisoned_buffer
from torch_disc.runtime import dispatch

ROOT = Path(__file__).parents[2]
SECONDS_PER_ENTRY = 600


def parse_arguments():
    parser = argparse.ArgumentParser(prog="scripts/op_coverage", description=__doc__)
    add = parser.add_argument
    add("entries", nargs="*", default=["*"], help="names or glob patterns, such as 'nn.functional.*pool*'")
    add(
        "--sweep", type=lambda text: text.split(","), default=list(SWEEPS), help=f"some of {','.join(SWEEPS)}"
    )
    add("--samples", type=int, help="at most this many of each entry's samples (default: all)")
    add("--seed", type=int, default=0)
    add("--results", type=Path, default=ROOT / "build/op_coverage.jsonl", help="verdicts are appended here")
    add("--rerun", choices=["failed", "uncompiled", "all"], help="by default, recorded verdicts stand")
    add("--seconds", type=float, default=float("inf"), help="stop after this long; the next run resumes")
    add("--write-docs", action="store_true", help="write docs/ops.md from the recorded verdicts")
    arguments = parser.parse_args()
    if unknown := set(arguments.sweep) - set(SWEEPS):
        parser.error(f"unknown sweep {', '.join(unknown)}: choose from {', '.join(SWEEPS)}")
    if unmatched := [pattern for pattern in arguments.entries if not fnmatch.filter(ENTRIES, pattern)]:
        parser.error(f"no OpInfo entry matches {', '.join(unmatched)}")
    return arguments


def recorded(path):
    """The latest verdict on each entry in each sweep."""
    verdicts = (
        [Verdict(**json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []
    )
    return {(verdict.entry, verdict.sweep): verdict for verdict in verdicts}


def is_due(verdict, arguments):
    if verdict is None or arguments.rerun == "all":
        return True
    if arguments.rerun:
        return verdict.status == "failed" or (
            arguments.rerun == "uncompiled" and verdict.status == "fallback"
        )
    return not verdict.is_complete and verdict.limit < (arguments.samples or float("inf"))


def work(jobs, arguments, pipe):
    os.environ["TORCH_DISC_CACHE"] = "off"
    logging.disable(logging.ERROR)  # tracing logs each sample that it refuses
    dispatch.padded_buffer = poisoned_buffer
    torch.set_num_threads(1)
    gc.freeze()  # Dynamo collects often, and the database is large
    for job in jobs:
        pipe.send(judge(*job, arguments.samples, arguments.seed))


def verdicts_on(jobs, arguments):
    """Judge in a child process, and start another after an entry that crashes or hangs."""
    context, waiting = multiprocessing.get_context("fork"), collections.deque(jobs)
    while waiting:
        reader, writer = context.Pipe(duplex=False)
        worker = context.Process(target=work, args=(list(waiting), arguments, writer))
        worker.start()
        writer.close()
        try:
            while waiting and reader.poll(SECONDS_PER_ENTRY):
                yield reader.recv()
                waiting.popleft()
            problem = "the process hung"
        except EOFError:
            worker.join()
            problem = f"the process ended with code {worker.exitcode}"
        finally:
            worker.kill()
            worker.join()
        if waiting:
            yield Verdict(*waiting.popleft(), arguments.samples, "failed", problems=[problem])


def main():
    arguments = parse_arguments()
    names = [name for name in ENTRIES if any(fnmatch.fnmatchcase(name, p) for p in arguments.entries)]
    chosen = [(n, sweep) for sweep in arguments.sweep for n in names if SWEEPS[sweep].applies_to(ENTRIES[n])]
    known = recorded(arguments.results)
    jobs = [job for job in chosen if is_due(known.get(job), arguments)]

    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + arguments.seconds
    with arguments.results.open("a") as log, tqdm(total=len(jobs), unit="entry", disable=None) as progress:
        for verdict in verdicts_on(jobs if arguments.seconds else [], arguments):
            known[verdict.entry, verdict.sweep] = verdict
            print(json.dumps(dataclasses.asdict(verdict)), file=log, flush=True)
            for problem in verdict.problems:
                progress.write(f"FAILED {verdict.entry} [{verdict.sweep}] {problem}")
            progress.set_description(verdict.sweep, refresh=False)
            progress.update()
            if time.monotonic() > deadline:
                break

    statuses = {job: known[job].status if job in known else "not run" for job in chosen}
    for sweep in arguments.sweep:
        counts = collections.Counter(status for job, status in statuses.items() if job[1] == sweep)
        print(f"{sweep}: {', '.join(f'{count} {status}' for status, count in counts.most_common())}")
    if arguments.write_docs:
        (ROOT / "docs/ops.md").write_text(table.render(known))
    return int("failed" in statuses.values())


if __name__ == "__main__":
    sys.exit(main())
