"""Two gloo ranks, started once for all these tests."""

import json

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="torch lacks torch.distributed")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(torchrun, folder):
    torchrun("train.py", folder, ranks=2)
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("style", ["ddp", "fsdp", "fsdp_whole", "tensor_parallel"])
def test_training_gives_eagers_losses(ranks, style):
    for run in (rank[style] for rank in ranks):
        assert run["disc"] == pytest.approx(run["eager"], rel=1e-4)
        assert run["disc"][-1] < run["disc"][0] * 0.9
        assert run["executions"] >= 2 * len(run["disc"])


def test_ddp_splits_the_graph_at_its_buckets(ranks):
    assert len(ranks[0]["ddp"]["steps"]) > 2


def test_collectives_run_in_order_between_regions(ranks):
    for rank in ranks:
        assert rank["collectives"]["disc"] == pytest.approx(rank["collectives"]["eager"], rel=1e-4)
        forward = [step.partition(".")[2].partition("_")[0] for step in rank["tensor_parallel"]["steps"][0]]
        assert forward == ["region", "all", "wait", "region", "all", "wait", "region"]


def test_ranks_compile_each_graph_once_between_them(ranks, folder):
    stats = [rank["stats"] for rank in ranks]
    stored = list((folder / "cache").rglob("*.executable.disc"))
    assert sum(each["compiles"] for each in stats) == len(stored)
    assert sum(each["disk_hits"] for each in stats) > len(stored) / 2
    assert not any(each["fallback_ops"] or each["failed_regions"] for each in stats)
