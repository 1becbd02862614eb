"""Random programs of views, in-place ops and mixed dtypes, on inputs with odd strides, against eager."""

import random
import warnings

import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

from support import assert_same, compile_whole
from torch_disc.planning.mutation import in_place
from torch_disc.runtime import dispatch

DTYPES = [torch.float32] * 3 + [
    torch.float64,
    torch.bfloat16,
    torch.int64,
    torch.int32,
    torch.uint8,
    torch.bool,
]

# Each makes a tensor of the given shape from a larger storage.
LAYOUTS = [
    "s[: n * m].view(n, m)",
    "s[3 : 3 + n * m].view(m, n).t()",
    "s[: 6 * n * m].view(2 * n, 3 * m)[1::2, ::3]",
    "s[5 : 5 + n * (m + 1)].view(n, m + 1)[:, 1:]",
    "s[:m].expand(n, m)",
]

# {x} and {y} are earlier values, {d} and {e} axes, {k} a small number and {t} a dtype. All the
# arithmetic is exact on halves, so rounding cannot flip a comparison.
VIEWS = [
    "{x}.transpose({d}, {e})", "{x}[..., {k}:]", "{x}[:{k}]", "{x}[::2]", "{x}.select({d}, {k})",
    "{x}.unsqueeze({d})", "{x}.squeeze()", "{x}.reshape(-1)", "{x}.flatten({d})", "{x}.diagonal({k})",
    "{x}.expand(2, *{x}.shape)", "{x}.chunk(2, {d})[-1]", "{x}.unfold({d}, 2, 2)", "{x}.contiguous()",
    "{x}.detach()", "{x}.view_as({y})", "{x}.to({t})",
]  # fmt: skip
COMPUTATIONS = [
    "{x} + {y}", "{x} * {y}", "{x} - {k}", "{x} * 0.5", "{x} // 2", "{x} % 3", "-{x}", "{x}.abs()",
    "{x} > {y}", "{x}.maximum({y})", "{x}.clamp(min={k})", "torch.where({x} > 0, {x}, {y})", "{x}.clone()",
    "{x}.sum({d})", "{x}.amax({d}, keepdim=True)", "{x}.argmin({d})", "{x}.cumsum({d})", "{x}.any({d})",
    "{x}.sort(dim={d}, stable=True)[1]", "{x} @ {y}.mT", "torch.cat([{x}, {y}], {d})", "{x}.flip({d})",
    "{x}.roll({k}, {d})", "{x}.tril({k})", "{x}[index]", "{x}.index_select({d}, index)",
    "{x}.repeat(2, 1, 1)", "torch.nn.functional.pad({x}, ({k}, 1))", "torch.ones_like({x})",
]  # fmt: skip
WRITES = [
    "{x}.add_({y})", "{x}.mul_({k})", "{x}.copy_({y})", "{x}.fill_({k})", "{x}.zero_()", "{x}.neg_()",
    "{x}.clamp_(max={k})", "{x}.masked_fill_({y} > 0, 1)", "{x}.index_fill_({d}, index, 2)", "{x}.triu_()",
    "{x}.index_put_((index,), {x}.new_ones(()), accumulate=True)", "{x}.cumsum_({d})",
    "{x}.index_add_({d}, index, {x}.index_select({d}, index))",
]  # fmt: skip
# Sending some of these to ATen cuts a program into several regions.
CUTS = [
    "aten.add", "aten.mul", "aten.neg", "aten.clamp", "aten.where", "aten.copy", "aten.clone", "aten.cumsum",
    "aten.flip", "aten.slice_scatter", "aten.index_put", "aten.triu",
]  # fmt: skip


def make_inputs(recipes):
    """The inputs, and the storages that they are views of."""
    generator, storages, inputs = torch.Generator().manual_seed(0), [], []
    for layout, dtype, n, m in recipes:
        low = -8 if dtype.is_signed else 0
        storages.append((torch.randint(low, 9, (400,), generator=generator) / 2).to(dtype))
        inputs.append(eval(layout, {"s": storages[-1], "n": n, "m": m}))
    return [torch.tensor([1, 0, 1]), *inputs], storages


def overlaps(x, y):
    """Eager's result is undefined if an op writes memory that it also reads through another view."""
    return 0 in x.stride() or (
        x is not y and x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()
    )


def make_program(rng, sizes):
    """Grow a program by the statements that eager accepts."""
    n, m = rng.choice(sizes), rng.choice(sizes)
    shapes = [(n, m), rng.choice([(n, m), (m, n), (1, m)])]
    recipes = [(rng.choice(LAYOUTS), rng.choice(DTYPES), *shape) for shape in shapes]
    values = dict(zip(["index", "v0", "v1"], make_inputs(recipes)[0], strict=True))
    names, lines = ["v0", "v1"], []
    for _ in range(rng.randint(6, 24)):
        kind, x, y = rng.choice([VIEWS, COMPUTATIONS, WRITES]), rng.choice(names[-4:]), rng.choice(names)
        d, e, k = rng.randint(-2, 1), rng.randint(-2, 1), rng.randint(-2, 3)
        expression = rng.choice(kind).format(x=x, y=y, d=d, e=e, k=k, t=rng.choice(DTYPES))
        if kind is WRITES and overlaps(values[x], values[y if y in expression else x]):
            continue
        try:
            result = eval(expression, {"torch": torch, **values})
        except (RuntimeError, IndexError, TypeError):
            continue
        if kind is WRITES:
            lines.append(expression)
        else:
            names.append(f"v{len(names)}")
            values[names[-1]] = result
            lines.append(f"{names[-1]} = {expression}")
    lines.append(f"return {names[-1]}, {rng.choice(names)}, {rng.choice(names)}, {rng.choice(names)} * 1")
    return "\n    ".join(["def program(index, v0, v1):", *lines]), recipes


def observe(function, recipes):
    """Everything that a caller can see: values, strides, writes to the inputs, and which results alias."""
    inputs, storages = make_inputs(recipes)
    outputs = function(*inputs)
    memories = [x.untyped_storage().data_ptr() for x in (*storages, *outputs) if x.numel()]
    return {
        "outputs": outputs,
        "storages": storages,
        "strides": [
            [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1]
            for x in outputs
            if x.numel()
        ],
        "aliases": [memories.index(memory) for memory in memories],
    }


def check_program(seed, dynamic):
    rng = random.Random(seed)
    source, recipes = make_program(rng, (5, 6, 7) if dynamic else (1, 2, 3, 4))
    in_aten = rng.sample(CUTS, rng.choice([0, len(CUTS) // 2]))
    namespace = {"torch": torch}
    exec(source, namespace)
    program = namespace["program"]

    def compare(compiled):
        torch._dynamo.reset()
        assert_same(observe(compiled, recipes), observe(program, recipes))

    try:
        with pytest.MonkeyPatch.context() as patch:
            if rng.random() < 0.5:  # take the paths of large tensors
                patch.setattr(in_place, "MIN_BYTES", 0)
                patch.setattr(dispatch, "RESIZABLE_BYTES", 0)
            compare(compile_whole(program, dynamic=dynamic, fallback=bool(in_aten), force_fallback=in_aten))
    except Exception as error:
        try:
            compare(torch.compile(program, backend="aot_eager", fullgraph=True, dynamic=dynamic))
        except Exception:
            warnings.warn(f"PyTorch's own tracing fails on this program:\n{source}", stacklevel=1)
            assume(False)
        error.add_note(f"{source}\n{recipes}\n{in_aten}")
        raise


@pytest.mark.parametrize(
    ("dynamic", "count"),
    [
        (False, 20),
        (True, 4),
        pytest.param(False, 1000, marks=pytest.mark.exhaustive),
        pytest.param(True, 300, marks=pytest.mark.exhaustive),
    ],
)
def test_random_programs_match_eager(dynamic, count):
    @settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # a smaller seed is no simpler program
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(st.integers(0, 2**32))
    def check(seed):
        check_program(seed, dynamic)

    check()
