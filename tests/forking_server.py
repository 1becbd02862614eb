"""A server that loads its weights, forks two workers, and prints what each of them ran."""

import copy
import json
import multiprocessing
import sys
import warnings

import jax
import torch

import torch_disc


def serve(models, x, expected, sender):
    report = {}
    with torch.no_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name, model in models.items():
            before = torch_disc.stats().executions
            torch.testing.assert_close(model(x), expected, atol=1e-4, rtol=1e-4)
            report[name] = torch_disc.stats().executions > before
    sender.send({**report, "warned": any(w.category is torch_disc.DiscWarning for w in caught)})


def fork_workers(count, *arguments):
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe(duplex=False) for _ in range(count)]
    for _, sender in pipes:
        context.Process(target=serve, args=(*arguments, sender), daemon=True).start()
        sender.close()
    return [receiver.recv() if receiver.poll(240) else "hangs" for receiver, _ in pipes]


def main(weights, exported):
    torch.set_num_threads(2)
    model, x, expected = torch.load(weights, weights_only=False, mmap=True)
    model.load_state_dict(copy.deepcopy(model.state_dict()))  # large enough to start ATen's threads
    compiled = {"compiled": torch.compile(model, backend="disc")}
    early = fork_workers(2, {**compiled, "exported": torch_disc.load(exported)}, x, expected)
    jax.numpy.ones(2).sum().block_until_ready()
    print(json.dumps([early, fork_workers(1, compiled, x, expected)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
