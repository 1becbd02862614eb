"""A program as plain data: its inputs, its statements, and how it is compiled and called."""

import math
import re
from dataclasses import dataclass

import torch

NAMESPACE = {"torch": torch, "F": torch.nn.functional, "math": math}
LAYOUTS = ("dense", "reversed", "rotated", "offset", "gapped", "cropped", "expanded")


@dataclass(frozen=True)
class Call:
    """Every size that equals `resize[0]` becomes `resize[1]`. `s` and `n` are Python numbers."""

    resize: tuple[int, int] = (0, 0)
    s: float = 0.3
    n: int = 2

    def size(self, size):
        return self.resize[1] if size == self.resize[0] else size


@dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: str = "dense"
    trained: bool = False
    below: int | None = None  # makes it an index

    def make(self, call):
        """The tensor, and the memory that it is a view of. Its elements are small multiples of a quarter."""
        shape, axes = [call.size(size) for size in self.shape], list(range(len(self.shape)))
        generator = torch.Generator().manual_seed(int(self.name[1:]))

        def draw(sizes):
            if self.below is not None:
                return torch.randint(call.size(self.below), sizes, generator=generator)
            whole = torch.randint(-6 if self.dtype.is_signed else 0, 7, sizes, generator=generator)
            return (whole / 4 if self.dtype.is_floating_point else whole // 2).to(self.dtype)

        match self.layout if shape else "dense":
            case "dense":
                x = memory = draw(shape)
            case "reversed":
                x = (memory := draw(shape[::-1])).permute(axes[::-1])
            case "rotated":  # channels-last, at rank 4
                axis = min(1, axes[-1])
                x = (memory := draw([*shape[:axis], *shape[axis + 1 :], shape[axis]])).movedim(-1, axis)
            case "offset":
                x = (memory := draw([math.prod(shape) + 3]))[3:].view(shape)
            case "gapped":
                x = (memory := draw([*shape[:-1], 2 * shape[-1]]))[..., 1::2]
            case "cropped":
                x = (memory := draw([*shape[:-1], shape[-1] + 1]))[..., 1:]
            case "expanded":
                x = (memory := draw(shape[1:])).expand(shape)
        return (x.detach().requires_grad_() if self.trained else x), memory


@dataclass(frozen=True)
class Statement:
    text: str
    is_exact: bool = True  # whether every right way to compute it gives the same bits

    @property
    def target(self):
        """The value that it defines. A write defines none."""
        found = re.match(r"(v\d+) = ", self.text)
        return found and found[1]

    @property
    def reads(self):
        return re.findall(r"\b[av]\d+\b", self.text)[bool(self.target) :]


@dataclass(frozen=True)
class Program:
    inputs: tuple[Input, ...]
    statements: tuple[Statement, ...]
    results: tuple[str, ...]
    calls: tuple[Call, ...] = (Call(),)
    dynamic: bool | None = False
    in_aten: tuple[str, ...] = ()  # sending some ops to ATen cuts the program into several regions
    as_large: bool = False  # small tensors take the paths of large ones

    @property
    def source(self):
        header = f"def program(s, n, {', '.join(x.name for x in self.inputs)}):"
        lines = [header, *(line.text for line in self.statements), f"return [{', '.join(self.results)}]"]
        return "\n    ".join(lines)

    def function(self):
        exec(self.source, namespace := dict(NAMESPACE))
        return namespace["program"]

    def __str__(self):
        how = f"dynamic={self.dynamic}, in_aten={self.in_aten}, as_large={self.as_large}"
        return "\n".join([self.source, *map(repr, self.inputs + self.calls), how])
