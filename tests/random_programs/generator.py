"""Grows a program from a seed, by the statements that eager accepts."""

import dataclasses
import math
import random

import torch

from random_programs.observing import REFUSALS, observe
from random_programs.program import LAYOUTS, NAMESPACE, Call, Input, Program, Statement
from random_programs.vocabulary import CUTS, FAMILIES, THEMES

FLOATS = [torch.float32] * 5 + [torch.float64, torch.bfloat16, torch.float16]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.uint8, torch.bool]
# XLA, its libraries and our rules change kernels at powers of two.
LONG = [(1 << power) + step for power in (5, 6, 7, 8, 9, 10, 12, 14, 15, 16) for step in (-1, 0, 1)] + [
    40_000
]
ROWS, WIDTHS = [1, 2, 7, 8, 9, 17, 31, 32, 33, 64, 100, 130], [3, 16, 24, 33, 64, 96, 128, 200]
MOST_ELEMENTS, LARGEST_VALUE = 300_000, 2000
KERNEL_ELEMENTS = 60_000  # most kernels that are no product start at 2^16 or 2^17


def generate(seed):
    rng = random.Random(seed)
    theme = rng.choices(list(THEMES), [3, 2, 2, 3, 2, 2])[0]
    trains, changes = rng.random() < 0.3, rng.choices([None, "sizes", "numbers"], [14, 4, 1])[0]
    shape = _first_shape(rng, theme, padded=changes == "sizes")
    draft = Draft(rng, theme, trains, favors_numbers=changes == "numbers")
    draft.add_input(shape, draft.dtype())
    if theme == "small":
        draft.add_input(rng.choice([shape, shape[::-1], (1, shape[1])]), draft.dtype())
    length = rng.randint(3, 12) if theme == "small" and not changes else rng.randint(2, 6)
    for _ in range(20 * length):
        if len(draft.statements) < length:
            draft.grow()
    program = dataclasses.replace(
        draft.program(),
        calls=_calls(rng, changes, shape),
        dynamic={None: False, "sizes": True, "numbers": None}[changes],
        in_aten=tuple(rng.sample(CUTS, len(CUTS) // 2)) if rng.random() < 0.2 else (),
        as_large=rng.random() < 0.3,
    )
    if trains and not _runs(program, program.calls[0]):  # such as after a write to a saved tensor
        inputs = tuple(dataclasses.replace(x, trained=False) for x in program.inputs)
        program = dataclasses.replace(program, inputs=inputs)
    return dataclasses.replace(program, calls=tuple(call for call in program.calls if _runs(program, call)))


def _first_shape(rng, theme, padded):
    match theme:
        case "small":
            shape = rng.choices((5, 6, 7) if padded else (1, 2, 3, 4, 5, 6), k=2)
        case "high rank":
            shape = rng.choices((1, 2, 2, 3, 4, 5, 8, 9, 12, 16), k=rng.randint(3, 8))
        case "long axis":
            shape = rng.choices((1, 2, 3, 5, 8, 33), k=rng.randint(0, 2))
            shape.insert(rng.randint(0, len(shape)), rng.choice(LONG))
        case "sequences":
            shape = [
                *rng.choices((1, 2, 3), k=rng.choice([0, 1, 2, 2])),
                rng.choice(ROWS),
                rng.choice(WIDTHS),
            ]
        case "images":
            shape = [rng.randint(1, 3), rng.choice(WIDTHS[:-2]), *rng.choices((3, 7, 8, 14, 17, 28), k=2)]
        case "large":
            shape = rng.choices([*ROWS, *WIDTHS, 513, 2049], k=rng.randint(2, 4))
    fits = (KERNEL_ELEMENTS if theme == "large" else 0) <= math.prod(shape) <= MOST_ELEMENTS * 2 // 3
    return tuple(shape) if fits else _first_shape(rng, theme, padded)


def _calls(rng, changes, shape):
    if changes == "numbers":
        return Call(), Call(s=0.7, n=3), Call(s=0.45, n=1)
    if changes == "sizes":
        size = rng.choice([size for size in shape if size >= 5] or shape)
        full = 1 << size.bit_length()  # it fills its bucket, so no padding hides a missing row
        others = [size + 1, size + 2, max(size - 1, 2), size * 3 // 2, full, full]
        return Call(), Call((size, rng.choice(others)), 0.7, 3)
    return (Call(),)


def _runs(program, call):
    try:
        observe(program, program.function(), call)
    except REFUSALS:
        return False
    return True


def _memory(x):
    return x.untyped_storage().data_ptr()


def _is_exact(x):
    """Sums and products of such numbers fit in a float32, in whatever order."""
    return not x.is_floating_point() or bool((x.float() * 64).frac().eq(0).all())


class Draft:
    """A program so far, with eager's values."""

    def __init__(self, rng, theme, trains, favors_numbers):
        self.rng, self.theme, self.trains = rng, theme, trains
        self.families = [*FAMILIES, *THEMES[theme] * 4, *["numbers"] * 12 * favors_numbers]
        self.inputs, self.statements, self.names = [], [], []
        self.values = {**NAMESPACE, "s": Call().s, "n": Call().n}
        self.rounded = set()  # the memory that holds inexact values

    def dtype(self):
        return self.rng.choice(
            DTYPES if self.rng.random() < (0.8 if self.theme == "small" else 0.3) else FLOATS
        )

    def add_input(self, shape, dtype, below=None):
        if math.prod(shape) > MOST_ELEMENTS:
            raise ValueError("too large")
        layout = (
            self.rng.choice(LAYOUTS)
            if self.rng.random() < (0.8 if self.theme == "small" else 0.3)
            else "dense"
        )
        trained = self.trains and dtype.is_floating_point and self.rng.random() < 0.8
        new = Input(f"a{len(self.inputs)}", tuple(shape), dtype, layout, trained, below)
        self.values[new.name] = new.make(Call())[0]
        self.inputs.append(new)
        return new.name

    def grow(self):
        self.names = self.names or [x.name for x in self.inputs]
        rng, known = self.rng, len(self.inputs)
        family = FAMILIES[rng.choice(self.families)]
        x = self.names[-1] if rng.random() < 0.6 else rng.choice(self.names[-4:])
        try:
            text = rng.choice(family.templates).format_map(Operands(self, x))
            statement = self._run(family, text, self.values[x])
        except REFUSALS:
            statement = None
        if statement:
            self.statements.append(statement)
        else:
            del self.inputs[known:]

    def _run(self, family, text, x):
        operands = [self.values[name] for name in Statement(text).reads]
        is_exact = self.rounded.isdisjoint(map(_memory, operands))
        if not is_exact and (family.jumps or (family.kinks and self.trains)):
            return None
        # Eager's result is undefined if an op writes memory that it also reads through another view.
        overlaps = 0 in x.stride() or any(y is not x and _memory(y) == _memory(x) for y in operands)
        if family.writes:
            if overlaps:
                return None
            exec(text, self.values)
            result = x
        else:
            if (
                "@" in text
                and math.prod(x.shape[:-1]) * math.prod(operands[-1].shape[-2:-1]) > 20 * MOST_ELEMENTS
            ):
                return None
            result = eval(text, self.values)
            if (
                result.numel() > MOST_ELEMENTS
                or result.dim() > 8
                or not (result.float().abs() <= LARGEST_VALUE).all()
            ):
                return None
            self.names.append(f"v{len(self.statements)}")
            self.values[self.names[-1]], text = result, f"{self.names[-1]} = {text}"
        is_exact = is_exact and not family.rounds and _is_exact(result)
        self.rounded |= set() if is_exact else {_memory(result)}
        return Statement(text, is_exact)

    def program(self):
        """It returns what nothing reads, so that no statement is dead, and sometimes more."""
        read = {name for line in self.statements if line.target for name in line.reads}
        results = [name for name in self.names if name[0] == "v" and name not in read]
        results += self.rng.choices(self.names, k=self.rng.choice([0, 0, 1, 2] if results else [1]))
        return Program(tuple(self.inputs), tuple(self.statements), tuple(results))


class Operands(dict):
    """Fills a template's fields. A tensor that must fit `x` is a new input each time that it is named."""

    def __init__(self, draft, name):
        rng, self.draft, self.x = draft.rng, draft, draft.values[name]
        rank = max(self.x.dim(), 1)
        d, e = rng.randrange(-rank, rank), rng.randrange(-rank, rank)
        super().__init__(x=name, y=rng.choice(draft.names), d=d, e=e, to=":, " * (d % rank))
        self.update(k=rng.randint(-2, 3), j=rng.randint(1, 3), t=rng.choice(DTYPES))
        is_wide = draft.theme in ("sequences", "images")
        self.width, self.length = (rng.choice(sizes if is_wide else (1, 3, 8)) for sizes in (WIDTHS, ROWS))
        self.window = rng.choice([1, 3, 3])

    def __missing__(self, field):
        rng, shape, add = self.draft.rng, self.x.shape, self.draft.add_input
        match field:
            case "index":
                return add([self.length], torch.int64, below=shape[self["d"]])
            case "spots":
                return add(shape, torch.int64, below=shape[self["d"]])
            case "rows":
                index = add([shape[self["d"]]], torch.int64, below=shape[self["d"]])
                later = ", None" * len(shape[self["d"] :][1:])
                return f"{index}[:{later}].expand_as({self['x']})"
            case "tokens":
                return add([rng.choice([2, 8]), self.length], torch.int64, below=math.prod(shape[:-1]))
            case "labels":
                return add([math.prod(shape[:-1])], torch.int64, below=shape[-1])
            case "partner":
                sizes = [rng.choice([1, size, size] if size > 1 else [1, 1, 2, 8]) for size in shape]
                return add(
                    sizes[rng.choice([0, 0, 1]) :], rng.choice([self.x.dtype] * 4 + [self.draft.dtype()])
                )
        shapes = {
            "row": lambda: shape[-1:],
            "bias": lambda: [self.width],
            "weight": lambda: [self.width, shape[-1]],
            "matrix": lambda: [shape[-1], self.width],
            "square": lambda: [shape[-1], shape[-1]],
            "keys": lambda: [*shape[:-2], self.length, shape[-1]],
            "scores": lambda: [shape[-2], self.length],
            "taps": lambda: [self.width, shape[1], *[self.window] * (len(shape) - 2)],
            "spread": lambda: [shape[1], self.width, *[self.window] * (len(shape) - 2)],
            "depthwise": lambda: [shape[1], 1, 3, 3],
            "grouped": lambda: [shape[1], 4, 3, 3],
            "channel": lambda: [shape[1]],
        }
        return add(shapes[field](), self.x.dtype)
