"""How many nanoseconds XLA's code for an op loses to ATen's kernel on one core of a CPU.

The figures come from the benchmark's `pace` suite, run without library calls.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from torch_disc.lowering.ir.graph import Node, Var
from torch_disc.lowering.ir.shapes import Size, is_static, substitute, symbols_of, wrap_axis
from torch_disc.traits import Trait

Loss = Callable[[Node], float]

# A graph is planned once, so a size that changes is taken to be larger than it was when traced.
GROWTH, UNKNOWN_SIZE, LONG_LINE = 4, 1024, 1 << 15


def _shape(node: Node, var: Var | None = None) -> list[int]:
    """As it was when traced. By default, of the first operand."""
    shape = (var or node.inputs[0]).tensor.shape
    values = {symbol: node.hints.get(symbol) or UNKNOWN_SIZE for symbol in symbols_of(shape)}
    return [substitute(size, values) if isinstance(size, Size) else size for size in shape]


def _elements(node: Node, var: Var | None = None) -> int:
    return math.prod(_shape(node, var)) * (1 if is_static(*(var or node.inputs[0]).tensor.shape) else GROWTH)


def _axis(node: Node) -> int:
    return wrap_axis(node.arguments["dim"], node.inputs[0].tensor.rank)


def _is_innermost(node: Node) -> bool:
    """Whether too few elements lie side by side to fill a vector."""
    return math.prod(_shape(node)[_axis(node) + 1 :]) < 8


def _each(nanoseconds: float) -> Loss:
    return lambda node: nanoseconds * _elements(node)


def _ordering(node: Node) -> float:
    """XLA sorts whole lines, and fast only by keys of 32 bits. ATen selects, or sorts by radix."""
    x, shape = node.inputs[0].tensor, _shape(node)
    if not shape:
        return 0
    sizes = x.shape if "dim" not in node.arguments else [x.shape[_axis(node)]]
    length = max(math.prod(shape) if "dim" not in node.arguments else shape[_axis(node)], 1)
    lines = math.prod(shape) // length
    length = length if is_static(*sizes) else max(length, LONG_LINE)  # these losses are too steep to risk
    if x.dtype.itemsize == 8:
        each = 80
    elif node.name == "aten.sort":
        each = 60 if lines == 1 and length >= LONG_LINE and not x.dtype.is_floating_point else 6
    elif length <= 32:
        each = 0
    elif node.name == "aten.topk" and x.dtype.is_floating_point and is_static(node.arguments["k"]):
        each = 2 if node.arguments["k"] <= 256 else 20
    else:
        each = 35
    return each * lines * length


def _scan(nanoseconds: float) -> Loss:
    return lambda node: nanoseconds * _elements(node) * _is_innermost(node)


def _positions(node: Node) -> float:
    """Of extremes. No kernel takes 64 bits, or a few columns."""
    if node.arguments.get("dim") is None or not (shape := _shape(node)):
        return 0
    has_few_columns = _is_innermost(node) and math.prod(shape[_axis(node) + 1 :]) > 1
    return 1.3 * _elements(node) * (has_few_columns or node.inputs[0].tensor.dtype.itemsize == 8)


def _scatter(node: Node) -> float:
    index = node.arguments["index"]
    return (1.5 if _is_innermost(node) else 1) * _elements(node, index) * (0 not in index.tensor.strides[-1:])


def _write_slices(node: Node) -> float:
    return (
        2.5
        * _elements(node, node.arguments["source"])
        * (node.inputs[0].tensor.rank > 1 and _is_innermost(node))
    )


def _bags(node: Node) -> float:
    is_maximum = node.arguments["mode"] == 2
    each = (10 if node.name == "aten._embedding_bag" else 0) if is_maximum else 0.8
    return each * _elements(node, node.arguments["indices"]) * _shape(node)[1]


def _wide_windows(node: Node) -> float:
    size, rank = node.arguments["kernel_size"], 3 if "3d" in node.name else 2
    volume = math.prod(size) ** (rank // len(size)) if is_static(*size) else 0
    pooled = node.inputs[0] if node.name.endswith("backward") else node.outputs[0]
    return volume * _elements(node, pooled) * (volume > 27)


def _uneven_windows(node: Node) -> float:
    pairs = zip(_shape(node, node.outputs[0]), _shape(node), strict=True)
    elements = max(_elements(node), _elements(node, node.outputs[0]))
    return 3.5 * elements * any(max(pair) % max(min(pair), 1) for pair in pairs)


def _elementwise(narrow: float, wide: float) -> Loss:
    """For a float of up to 32 bits, and for a float64."""

    def loss(node: Node) -> float:
        dtype = node.outputs[0].tensor.dtype
        return (
            (wide if dtype == torch.float64 else narrow)
            * _elements(node, node.outputs[0])
            * dtype.is_floating_point
        )

    return loss


def _power(node: Node) -> float:
    """Small whole powers and square roots are plain arithmetic."""
    return _elementwise(3, 9)(node) * (node.args[1] not in (*range(-2, 4), 0.5, -0.5))


def _product(node: Node) -> float:
    """Of the types that have no kernel."""
    x, y = node.args[:2]
    dtype, work = x.tensor.dtype, _elements(node, x) * _shape(node, y)[-1]
    return work * (0.07 if dtype.is_complex else dtype == torch.int64)


def _by_name(table: dict[str, Loss]) -> dict[str, Loss]:
    return {f"aten.{name}": loss for names, loss in table.items() for name in names.split()}


LOSSES: dict[Trait, dict[str, Loss]] = {
    Trait.SLOW_SORT: _by_name({"sort topk kthvalue median nanmedian mode": _ordering}),
    Trait.SCALAR_KERNELS: _by_name(
        {
            "cumsum cumprod": _scan(4),
            "cummax cummin logcumsumexp _logcumsumexp": _scan(10),
            "scatter scatter_add scatter_reduce": _scatter,
            "index_add index_copy index_reduce": _write_slices,
            "index_select": lambda node: _elements(node, node.outputs[0]) * (node.inputs[0].tensor.rank == 1),
            "argmax argmin max min": _positions,
            "_embedding_bag _embedding_bag_forward_only": _bags,
            "max_pool2d_with_indices max_pool2d_with_indices_backward": _wide_windows,
            "max_pool3d_with_indices max_pool3d_with_indices_backward": _wide_windows,
            "adaptive_max_pool2d adaptive_max_pool3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa": _each(
                3
            ),
            "_adaptive_avg_pool2d _adaptive_avg_pool3d": _uneven_windows,
            "_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward": _uneven_windows,
            "grid_sampler_2d grid_sampler_3d": lambda node: 15 * _elements(node, node.outputs[0]),
            "_pdist_forward _pdist_backward": lambda node: (
                0.1
                * _elements(node, node.arguments["self"])
                * _shape(node, node.arguments["self"])[0]
                * (node.arguments["p"] == 2)
            ),
            "linalg_cholesky_ex cholesky": _each(30),
            "linalg_solve_triangular": lambda node: 4 * _elements(node) * (_shape(node)[-1] <= 64),
            "_fft_c2c _fft_r2c _fft_c2r": lambda node: 4 * _elements(node) * (len(node.arguments["dim"]) > 1),
            "mm bmm": _product,
            "pow": _power,
            "gcd": _each(50),
            "erfinv": _elementwise(10, 9),
            "lgamma": _elementwise(20, 11),
            "digamma": _elementwise(20, 14),
            "fmod remainder": _elementwise(1.7, 0),
            "sin cos": _elementwise(0, 7),
            "tan asin acos sinh cosh": _elementwise(0, 4),
            "erf": _elementwise(0, 2),
        }
    ),
}
