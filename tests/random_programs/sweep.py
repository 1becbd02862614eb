"""Tries seeds in a worker, so that a crash is a failed case."""

import contextlib

from worker import Worker, WorkerLost

from random_programs.judge import Verdict, serve
from random_programs.shrinking import shrink


def verdict_on(program, worker):
    try:
        return worker(program)
    except WorkerLost as lost:
        return Verdict("failed", str(lost))


def sweep(seeds, shrinks=True):
    """Each seed with its verdict. The problem of one that failed ends with the program."""
    with contextlib.closing(Worker(serve, patience=300)) as worker:
        for seed in seeds:
            program = worker(seed)
            verdict = verdict_on(program, worker)
            if verdict.status == "failed" and shrinks:
                small = shrink(program, lambda smaller: verdict_on(smaller, worker).status == "failed")
                if (again := verdict_on(small, worker)).status == "failed":
                    program, verdict = small, again
            if verdict.status != "right":
                verdict = verdict._replace(problem=f"{verdict.problem}\n{program}")
            yield seed, verdict
