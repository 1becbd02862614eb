"""The body of a function while kernels replace parts of it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from torch_disc.lowering.hlo.builder import Builder, Value
from torch_disc.lowering.hlo.record import Operation, Tensor
from torch_disc.lowering.kernels.calls import PendingKernel


class Block:
    def __init__(self, b: Builder) -> None:
        self.b, self.returned = b, b.operations[-1]
        self.operations = list(b.operations)  # each after those that it reads
        self.removed: set[Operation] = set()
        for op in b.operations:
            _link(op)
        self._remove_unused(self.operations)

    def _remove_unused(self, candidates: Iterable[Operation]) -> None:
        pending = list(candidates)
        while pending:
            op = pending.pop()
            if op is not self.returned and op not in self.removed and not any(x.users for x in op.results):
                self._remove(op)
                pending += [x.producer for x in op.operands if x.producer]
        self.operations = [op for op in self.operations if op not in self.removed]

    def _remove(self, op: Operation) -> None:
        self.removed.add(op)
        for x in op.operands:
            x.users.remove(op)

    def replace(
        self, old: Sequence[Operation], waiting: Collection[Operation], new: Sequence[Operation],
        results: Mapping[Tensor, Value], tidies: bool = True,
    ) -> None:  # fmt: skip
        """Put `new` where the last of `old` was, and after it those `waiting` for a result of `old`.

        Unless `new` reads all that `old` did, it `tidies` what nothing reads any more.
        """
        end = self.operations.index(old[-1]) + 1
        head = self.operations[:end]
        moved = [op for op in head if op in waiting]
        self.operations[:end] = [*(op for op in head if op not in waiting), *new, *moved]
        for op in new:
            _link(op)
        for op in old:
            self._remove(op)
        for before, value in results.items():
            after = self.b.tensor(value)
            before.ir.replace_all_uses_with(value.ir)
            for user in before.users:
                user.operands[user.operands.index(before)] = after
            after.users, before.users = after.users + before.users, []
        if tidies:
            self._remove_unused(x.producer for op in old for x in op.operands if x.producer)

    def return_instead(self, new: Sequence[Operation], results: Mapping[int, Value]) -> None:
        """Put `new` last, and return its values in these places."""
        self.operations[-1:-1] = new
        for op in new:
            _link(op)
        old = [self.returned.operands[i] for i in results]
        for (i, value), before in zip(results.items(), old, strict=True):
            self.returned.ir.operands[i], self.returned.operands[i] = value.ir, self.b.tensor(value)
            self.returned.operands[i].users.append(self.returned)
            before.users.remove(self.returned)
        self._remove_unused(x.producer for x in old if x.producer)

    def read_instead(self, op: Operation, old: Tensor, new: Tensor) -> None:
        for i in [i for i, x in enumerate(op.operands) if x is old]:
            op.operands[i] = new
            if op not in self.b.kernel_calls:
                op.ir.operands[i] = new.ir
            old.users.remove(op)
            new.users.append(op)
        self._remove_unused([old.producer] if old.producer else [])

    def kernels(self) -> list[tuple[Operation, PendingKernel]]:
        calls = self.b.kernel_calls
        return [(op, calls[op]) for op in self.operations if op in calls and op not in self.removed]

    def add_operand(self, kernel: Operation, position: int, x: Tensor) -> None:
        """To a placeholder. Only its record gets it, since `emit.py` writes the call from that."""
        kernel.operands.insert(position, x)
        x.users.append(kernel)

    def wait(self, kernel: Operation, earlier: Operation) -> None:
        """Has one kernel start only once another has finished.

        XLA orders its steps by the buffers that they read and write, and neither by a barrier nor by the
        module's text. So the later call takes a result of the earlier as an operand, and never looks at it.
        """
        result = min((x for x in earlier.results if x.numel), key=lambda x: x.numel)
        self.add_operand(kernel, len(kernel.operands), result)

    def finish(self) -> None:
        """Make the module's text agree."""
        placed: set[Operation] = set()

        def place(op: Operation) -> None:
            if op in placed:
                return
            placed.add(op)
            for x in op.operands:  # a size or a constant may have been made elsewhere
                if x.producer:
                    place(x.producer)
            if op is not self.returned:
                op.ir.move_before(self.returned.ir)

        for op in self.operations:
            if op not in self.removed:
                place(op)
        # Readers go first. A replacement may be newer than its readers, so the order is not just reversed.
        unused = [op for op in reversed(self.b.operations) if op not in placed]
        while unused:
            unused = [op for op in unused if not self._erase(op)]

    def _erase(self, op: Operation) -> bool:
        if any(True for x in op.results for _ in x.ir.uses):
            return False
        op.ir.erase()
        return True


def _link(op: Operation) -> None:
    for x in op.operands:
        x.users.append(op)
