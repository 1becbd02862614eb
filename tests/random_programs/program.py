"""A program as plain data: its inputs, its statements, and how it is compiled and called."""

import linecache
import math
import re
from dataclasses import dataclass

import torch

from random_programs import layers

NAMESPACE = {
    "torch": torch,
    "F": torch.nn.functional,
    "math": math,
    "int8_linear": layers.int8_linear,
    "int4_linear": layers.int4_linear,
    "grouped_linear": layers.grouped_linear,
    "flex": layers.plain_flex,
    "near_repeats": layers.near_repeats,
}
FILE, FIRST_LINE = "random_program", 2  # where compiled code finds the first statement
LARGEST_VALUE = 2000  # of a float that is no outlier
LAYOUTS = ("dense", "reversed", "rotated", "offset", "gapped", "cropped", "expanded")


def is_exact(x):
    """Sums and products of such numbers fit in a float32, in whatever order."""
    return not x.is_floating_point() or bool((((x.double() * 64).frac() == 0) & (x.abs() <= 1 << 15)).all())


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
    values: str = "small"  # multiples of a quarter; or "constant", "any bits" or "rarely true"
    level: float = 0  # is added to small and constant values

    def _draw(self, sizes, call):
        generator = torch.Generator().manual_seed(int(self.name[1:]))
        if self.below is not None:
            return torch.randint(call.size(self.below), sizes, generator=generator)
        match self.values:
            case "small":
                whole = torch.randint(-6 if self.dtype.is_signed else 0, 7, sizes, generator=generator)
                steps = whole / 4 if self.dtype.is_floating_point else whole // 2
                return (steps + self.level).to(self.dtype)
            case "constant":
                return torch.full(sizes, self.level).to(self.dtype)
            case "any bits":  # with both limits, where negation and steps of one overflow
                limits, choice = torch.iinfo(self.dtype), torch.randint(16, sizes, generator=generator)
                x = torch.randint(limits.min, limits.max, sizes, generator=generator, dtype=self.dtype)
                return x.masked_fill(choice == 0, limits.min).masked_fill(choice == 1, limits.max)
            case "rarely true":  # so that most windows and lines of a large tensor hold none
                x = torch.zeros(sizes, dtype=self.dtype)
                x.view(-1)[torch.randint(x.numel(), [1 + x.numel() // 20_000], generator=generator)] = True
                return x

    def make(self, call, in_float64=False, device="cpu"):
        """The tensor, and the memory that it is a view of."""
        shape, axes = [call.size(size) for size in self.shape], list(range(len(self.shape)))

        def draw(sizes):
            with torch.device("cpu"):  # so that every device gets the same numbers
                x = self._draw(sizes, call).to(device)
            return x.double() if in_float64 and x.is_floating_point() else x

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
    fill: float = -1e9  # the outlier, for statements that name it
    device: str = "cpu"

    @property
    def has_outliers(self):
        return bool(re.search(r"\bfill\b", self.source))

    @property
    def source(self):
        header = f"def program(s, n, {', '.join(x.name for x in self.inputs)}):"
        lines = [header, *(line.text for line in self.statements), f"return [{', '.join(self.results)}]"]
        return "\n    ".join(lines)

    def namespace(self):
        return {**NAMESPACE, "fill": self.fill}

    def function(self, **replaced):
        # PyTorch passes on a node's line only if it can read the line's text.
        linecache.cache[FILE] = len(self.source), None, self.source.splitlines(keepends=True), FILE
        exec(compile(self.source, FILE, "exec"), namespace := self.namespace() | replaced)
        return namespace["program"]

    def __str__(self):
        how = f"dynamic={self.dynamic}, in_aten={self.in_aten}, as_large={self.as_large}, fill={self.fill}"
        return "\n".join([self.source, *map(repr, self.inputs + self.calls), how])
