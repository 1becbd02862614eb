"""Tries seeds in workers, so that a crash is a failed case."""

import concurrent.futures
import contextlib
import dataclasses
import queue
import time

from worker import Worker, WorkerLost

from random_programs.judge import Verdict, serve
from random_programs.shrinking import shrink

PATIENCE = 180  # seconds for one program


def _verdict_on(program, worker):
    try:
        return worker(program)
    except WorkerLost as lost:
        return Verdict("failed", str(lost))


def _after_crash_in_eager(seed, worker, lost):
    """The worker is now a new process, in which no compiled code can have done any damage."""
    try:
        worker(seed)
    except WorkerLost:
        return Verdict("invalid", f"Eager cannot run it: {lost}.")
    return Verdict("failed", f"While eager ran it, {lost}, but only after earlier programs had run there.")


def sweep(seeds, processes=1, device="cpu"):
    """Each seed with its program and its verdict, in order."""
    idle = queue.SimpleQueue()

    def attempt(seed):
        worker = idle.get()
        try:
            program = dataclasses.replace(worker(seed), device=device)
            return seed, program, _verdict_on(program, worker)
        except WorkerLost as lost:
            return seed, None, _after_crash_in_eager(seed, worker, lost)
        finally:
            idle.put(worker)

    with contextlib.ExitStack() as stack:
        for _ in range(processes):
            idle.put(stack.enter_context(contextlib.closing(Worker(serve, patience=PATIENCE))))
        threads = concurrent.futures.ThreadPoolExecutor(processes)
        stack.callback(threads.shutdown, cancel_futures=True)
        yield from threads.map(attempt, seeds)


def shrunk(failures, seconds):
    """Each failed (seed, program, verdict) again, as small as its share of the time can make it."""
    end = time.monotonic() + seconds
    with contextlib.closing(Worker(serve, patience=PATIENCE)) as worker:
        for done, (seed, program, verdict) in enumerate(failures):
            now = time.monotonic()
            deadline = now + (end - now) / (len(failures) - done)
            yield seed, *(_shrunk(program, verdict, worker, deadline) if program else (program, verdict))


def _shrunk(program, verdict, worker, deadline):
    verdicts = {program: verdict}

    def fails(smaller):
        if time.monotonic() >= deadline:
            return False
        verdicts[smaller] = _verdict_on(smaller, worker)
        return verdicts[smaller].status == "failed"

    small = shrink(program, fails)
    return small, verdicts[small]


def report(seed, program, verdict):
    return f"Seed {seed} {verdict.status}: {verdict.problem}\n{program or ''}\n"
