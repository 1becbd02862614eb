"""One rank of test_torchrun.py: trains in each style, eagerly and compiled, and writes what it saw."""

import datetime
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torch_disc
from torch_disc.execution.compiled_graph import CompiledGraph

STEPS = 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(256, 1024), nn.Linear(1024, 256), nn.LayerNorm(256)

    def forward(self, x):
        return self.norm(self.down(nn.functional.gelu(self.up(x))))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def ddp(model, mesh, compile):
    # Small buckets make Dynamo split the graph, so that all-reduces overlap the backward.
    return compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1.5))


def fsdp(model, mesh, compile):
    for i, layer in enumerate(model.layers):
        model.layers[i] = fully_shard(compile(layer), mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp_whole(model, mesh, compile):
    for layer in [*model.layers, model]:
        fully_shard(layer, mesh=mesh)
    return compile(model)


def tensor_parallel(model, mesh, compile):
    for layer in model.layers:
        parallelize_module(layer, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return compile(model, fullgraph=True)


def disc(model, **settings):
    return torch.compile(model, backend="disc", options={"fallback": False}, **settings)


def losses(style, mesh, compile):
    torch.manual_seed(0)
    model = style(Stack(), mesh, compile)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    torch.manual_seed(1 if style is tensor_parallel else 1 + dist.get_rank())
    x, y = torch.randn(2, 8, 256)
    seen = []
    for _ in range(STEPS):
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.append(loss.item())
    return seen


def exchange(x):
    """Two collectives in flight at once, with work before, between and after them."""
    group = dist.group.WORLD
    total = collectives.all_reduce(x.sin(), "sum", group)
    largest = collectives.all_reduce(x.cos(), "max", group)
    summed = (largest + total).exp()
    dist.all_reduce(summed)
    return summed * total, collectives.all_reduce(summed + 1, "min", group)


def exchanged(compile):
    function, x = compile(exchange), torch.arange(4.0) + dist.get_rank()
    pending = collectives.all_reduce(x, "sum", dist.group.WORLD)  # an AsyncCollectiveTensor
    return torch.cat([*function(x), *function(pending)]).tolist()


def main(folder):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=240))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    plans, make_plan = [], CompiledGraph._make_plan
    CompiledGraph._make_plan = lambda self: plans.append(make_plan(self)) or plans[-1]

    runs = {s.__name__: lambda c, s=s: losses(s, mesh, c) for s in (ddp, fsdp, fsdp_whole, tensor_parallel)}
    report = {}
    for name, run in {**runs, "collectives": exchanged}.items():
        torch._dynamo.reset()
        plans.clear()
        before = torch_disc.stats()
        report[name] = {
            "eager": run(lambda model, **_: model),
            "disc": run(disc),
            "executions": torch_disc.stats().executions - before.executions,
            "steps": [[step.name for step in plan.steps.nodes if not step.is_view] for plan in plans],
        }
    report["stats"] = dict(torch_disc.stats())
    (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
