"""A repeated block is lowered and compiled once."""

import pytest
import torch
from torch import nn

from support import assert_same, compile_whole, counting, with_gradients
from torch_disc.runtime.cache.executables import loaded


class Block(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("cache", torch.zeros(8192, 4))

    def forward(self, x, position=None):
        y = super().forward(x).sin()
        if position is not None:
            self.cache.index_copy_(0, position, y)
            y = y + self.cache.sum(0)
        return x + y


class Nested(Block):
    @torch.compiler.nested_compile_region
    def forward(self, x, position=None):
        return super().forward(x, position)


class Stack(nn.ModuleList):
    def __init__(self, kind, depth):
        torch.manual_seed(0)
        super().__init__(kind() for _ in range(depth))

    def forward(self, x, position=None):
        for block in self:
            x = block(x, position)
        return x


@pytest.fixture
def uncached(monkeypatch):
    monkeypatch.setenv("TORCH_DISC_CACHE", "off")
    loaded.clear()


@torch.no_grad()
@pytest.mark.parametrize("dynamic", [False, True])
def test_each_call_of_a_block_runs_the_same_code(dynamic, uncached):
    model, x = Stack(Nested, 5), torch.randn(7, 4)
    if dynamic:
        torch._dynamo.mark_dynamic(x, 0)
    with counting() as change:
        assert_same(compile_whole(model, dynamic=None, kernels=False)(x), model(x))
    assert change.executions == 5 and change.compiles == 1 and change.lowerings <= 2


def test_training_takes_no_more_code_with_depth(uncached):
    def lowerings(depth):
        model, reference, x = Stack(Nested, depth), Stack(Block, depth), torch.randn(3, 4)
        with counting() as change:
            assert_same(with_gradients(compile_whole(model), x), with_gradients(reference, x))
        assert_same([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
        return change.lowerings

    assert lowerings(3) == lowerings(6)


@torch.no_grad()
def test_blocks_write_their_caches_and_their_trace_is_kept():
    changes = []
    for _ in range(2):
        torch._dynamo.reset()
        model, reference, x = Stack(Nested, 4), Stack(Block, 4), torch.randn(1, 4)
        compiled = compile_whole(model)
        with counting() as change:
            for position in torch.tensor([[2], [5]]):
                assert_same(compiled(x, position), reference(x, position))
        assert_same(list(model.buffers()), list(reference.buffers()))
        changes.append(change)
    assert changes[0].compiles == 2
    assert (changes[1].traces, changes[1].lowerings) == (0, 0)


@torch.no_grad()
def test_an_op_with_no_lowering_splits_only_its_block():
    model, x = Stack(Nested, 3), torch.randn(7, 4)
    with counting() as change:
        assert_same(compile_whole(model, fallback=True, force_fallback=["aten.sin"])(x), model(x))
    assert change.fallback_ops == {"aten.sin": 3}


@torch.no_grad()
def test_blocks_that_are_compiled_one_by_one_compile_once(tmp_path):
    class Numbered(Block):
        def forward(self, x, scales):
            return super().forward(x) * scales[self.number]  # so Dynamo traces each block anew

    model, x, scales = Stack(Numbered, 4), torch.randn(6, 4), [torch.randn(4) for _ in range(4)]
    for number, block in enumerate(model):
        block.number = number
    want = model(x, scales)
    for block in model:
        block.compile(backend="disc", options={"cache_dir": tmp_path})
    with counting() as change:
        assert_same(model(x, scales), want)
    assert (change.traces, change.lowerings, change.compiles, change.executions) == (1, 1, 1, 4)


@torch.no_grad()
def test_a_block_that_reads_a_number_is_lowered_as_a_call(lowered):
    @torch.compiler.nested_compile_region
    def scaled(x, count):
        return x * count.item()

    def twice(x, first, second):
        return scaled(scaled(x, first), second)

    arguments = torch.randn(5), torch.tensor(2), torch.tensor(-3)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert_same(compile_whole(twice)(*arguments), twice(*arguments))
    assert len(lowered) == 1  # inlined, each `item` would end a region
