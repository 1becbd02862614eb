"""Random ops, as functions of the generator's bits. Those that are given a `generator=` stay in ATen."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_disc.lowering import hlo
from torch_disc.lowering.frontend import generator
from torch_disc.lowering.frontend.decompositions import decomposes
from torch_disc.lowering.hlo.builder import Builder, Value
from torch_disc.lowering.ir.dtypes import opmath
from torch_disc.lowering.ir.graph import TensorType
from torch_disc.lowering.ir.shapes import numel
from torch_disc.lowering.ops.reductions import row_major_position
from torch_disc.lowering.registry import lowers

aten = torch.ops.aten


@lowers(generator.random_bits)
def random_bits(key: Value, stream: int, *, b: Builder, out: TensorType) -> Value:
    def rotate(x: Value, distance: int) -> Value:
        return hlo.shift_left(x, distance) | hlo.shift_right_logical(x, 32 - distance)

    short = not b.is_unbounded(*out.shape) and numel(b.stored_shape(out.shape)) < 2**31
    position = row_major_position(b, out.shape, range(out.rank), torch.int32 if short else torch.int64)
    upper = hlo.scalar(b, 0 if short else hlo.shift_right_logical(position, 32), torch.int32)
    words = [hlo.reshape(hlo.slice(key, 0, i, 1), ()) for i in range(2)]
    low, high = generator.threefry(
        words, position.to(torch.int32), upper + (stream << generator.STREAM_SHIFT), rotate
    )
    if out.dtype == torch.int32:
        return low
    return hlo.shift_left(high.to(torch.int64), 32) | (low.to(torch.int64) & 0xFFFFFFFF)


def _bits(like: Tensor, dtype: torch.dtype) -> Tensor:
    return generator.random_bits(generator.seed(like.device), 0, like.shape, dtype)


def _scaled(bits: Tensor, dtype: torch.dtype) -> Tensor:
    steps = round(2 / torch.finfo(dtype).eps)
    return (bits & (steps - 1)).to(opmath(dtype)) * (1 / steps)


def _unit(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Uniform on [0, 1), in steps that `dtype` holds exactly. By default, in `like`'s arithmetic type."""
    dtype = dtype or (torch.float64 if like.dtype == torch.float64 else torch.float32)
    return _scaled(_bits(like, torch.int64 if dtype == torch.float64 else torch.int32), dtype)


def _waiting_time(u: Tensor) -> Tensor:
    """Never 0, since callers divide by it."""
    return -torch.log1p(-u.clamp_min(torch.finfo(u.dtype).eps / 4))


def _exponential(like: Tensor) -> Tensor:
    return _waiting_time(_unit(like))


def _gaussian(like: Tensor) -> Tensor:
    """By the Box-Muller transform."""
    part = torch.empty_like(like, dtype=like.dtype.to_real())
    if part.dtype == torch.float64:
        first, second = _unit(part), _unit(part)
    else:  # one draw has bits enough for both
        bits = _bits(part, torch.int64)
        first, second = (_scaled(half.to(torch.int32), torch.float32) for half in (bits, bits >> 32))
    radius, angle = _waiting_time(first), second * math.tau
    if like.is_complex():
        return torch.polar(radius.sqrt(), angle)
    return (radius * 2).sqrt() * angle.cos()


def _fills(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a sampler whose result takes the dtype and strides of its first argument.

    A sampler returns NotImplemented for bad parameters, so that ATen raises its own error.
    """

    def register(sample: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(sample)
        def fill(like: Tensor, *args: Any, generator: Any = None, **kwargs: Any) -> Any:
            values = NotImplemented if generator is not None else sample(like, *args, **kwargs)
            return values if values is NotImplemented else aten.copy.default(torch.empty_like(like), values)

        return decomposes(*ops)(fill)

    return register


@_fills(aten.uniform.default)
def uniform(like: Tensor, low: float = 0.0, high: float = 1.0) -> Any:
    if like.is_complex():
        part = torch.empty_like(like, dtype=like.dtype.to_real())
        return torch.complex(uniform(part, low, high), uniform(part, low, high))
    if not like.is_floating_point() or not 0 <= high - low <= torch.finfo(like.dtype).max:
        return NotImplemented
    if (low, high) == (0, 1):
        return _unit(like, like.dtype)
    values = (_unit(like) * (high - low) + low).to(like.dtype)
    return torch.where(values >= high, low, values)  # rounding may reach the open end


@_fills(aten.normal_functional.default)
def normal(like: Tensor, mean: float = 0.0, std: float = 1.0) -> Any:
    if not (like.is_floating_point() or like.is_complex()) or not std >= 0:
        return NotImplemented
    if (mean, std) == (0, 1):
        return _gaussian(like)
    return _gaussian(like) * std + (complex(mean, mean) if like.is_complex() else mean)


@_fills(aten.log_normal.default)
def log_normal(like: Tensor, mean: float = 1.0, std: float = 2.0) -> Any:
    return (_gaussian(like) * std + mean).exp() if like.is_floating_point() and std > 0 else NotImplemented


@_fills(aten.exponential.default)
def exponential(like: Tensor, lambd: float = 1.0) -> Any:
    return _exponential(like) / lambd if like.is_floating_point() and lambd > 0 else NotImplemented


@_fills(aten.cauchy.default)
def cauchy(like: Tensor, median: float = 0.0, sigma: float = 1.0) -> Any:
    if not like.is_floating_point() or not sigma > 0:
        return NotImplemented
    return ((_unit(like) - 0.5) * math.pi).tan() * sigma + median


@_fills(aten.geometric.default)
def geometric(like: Tensor, p: float) -> Any:
    return (_exponential(like) / -math.log1p(-p)).ceil() if 0 < p < 1 else NotImplemented


@_fills(aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli(like: Tensor, p: Tensor | float = 0.5) -> Any:
    if not isinstance(p, Tensor):
        return _unit(like) < p if 0 <= p <= 1 else NotImplemented
    if not p.is_floating_point() or p.device != like.device:
        return NotImplemented
    aten._assert_async.msg(((p >= 0) & (p <= 1)).all(), "bernoulli expects probabilities between 0 and 1")
    return _unit(like, opmath(p.dtype)) < p


@decomposes(aten.bernoulli.default)
def bernoulli_of(p: Tensor, *, generator: Any = None) -> Any:
    return bernoulli(p.new_empty(p.shape), p, generator=generator)


@_fills(getattr(aten.random, "from"))
def integers(like: Tensor, low: int, high: int | None) -> Any:
    if like.dtype == torch.bool:
        least, end = 0, 2
    elif like.is_floating_point():
        end = round(2 / torch.finfo(like.dtype).eps) + 1  # it holds every integer below this
        least = 1 - end
    elif like.is_complex():
        return NotImplemented
    else:
        least, end = torch.iinfo(like.dtype).min, torch.iinfo(like.dtype).max + 1
    high = end if high is None else high
    if not least <= low < high <= end or high - low > 2**63:
        return NotImplemented
    natural = _bits(like, torch.int64) & (2**63 - 1)
    if isinstance(span := high - low, int) and span < 2**31:
        # The top of a 94-bit product. Unlike a remainder, it vectorizes.
        return (((natural >> 31) * span + (((natural & (2**31 - 1)) * span) >> 31)) >> 32) + low
    return (natural if high - low == 2**63 else natural % (high - low)) + low


@decomposes(aten.random.default, aten.random.to)
def naturals(like: Tensor, high: int | None = None, *, generator: Any = None) -> Any:
    return integers(like, 0, high, generator=generator)


def _factory(op: Any, sample: Callable[..., Any], default_dtype: torch.dtype | None = None) -> None:
    """Register an op whose last positional argument is the result's size."""

    @decomposes(op)
    def make(*args: Any, generator: Any = None, **options: Any) -> Any:
        if options.get("pin_memory"):
            return NotImplemented
        options["dtype"] = options.get("dtype") or default_dtype
        like = torch.empty(args[-1], **options)
        return sample(like, *args[:-1], generator=generator)


def _imitation(op: Any, sample: Callable[..., Any]) -> None:
    @decomposes(op)
    def make(x: Tensor, *args: Any, **options: Any) -> Any:
        return NotImplemented if options.get("pin_memory") else sample(torch.empty_like(x, **options), *args)


_factory(aten.rand.default, uniform)
_factory(aten.randn.default, normal)
_factory(aten.normal.float_float, normal)
_factory(aten.randint.default, naturals, torch.int64)
_factory(aten.randint.low, integers, torch.int64)
_imitation(aten.rand_like.default, uniform)
_imitation(aten.randn_like.default, normal)
_imitation(aten.randint_like.default, naturals)
_imitation(aten.randint_like.low_dtype, integers)


@decomposes(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor)
def normal_around(mean: Tensor | float, std: Tensor | float = 1.0, *, generator: Any = None) -> Any:
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    if generator is not None or not tensors[0].is_floating_point():
        return NotImplemented
    if isinstance(std, Tensor):
        aten._assert_async.msg((std >= 0).all(), "normal expects all elements of std >= 0.0")
    elif not std >= 0:
        return NotImplemented
    like = tensors[0].new_empty(torch.broadcast_shapes(*(x.shape for x in tensors)))
    return (_gaussian(like) * std + mean).to(like.dtype)


@decomposes(aten.randperm.default)
def randperm(n: int, *, dtype: torch.dtype | None = None, **options: Any) -> Any:
    if options.get("pin_memory"):
        return NotImplemented
    return _bits(torch.empty(n, **options), torch.int64).argsort().to(dtype or torch.int64)


@decomposes(aten.multinomial.default)
def multinomial(weights: Tensor, count: int, replacement: bool = False, *, generator: Any = None) -> Any:
    if generator is not None or not weights.is_floating_point():
        return NotImplemented
    if not count > 0 or (not replacement and count > weights.shape[-1]):
        return NotImplemented
    valid = ((weights >= 0) & (weights < math.inf)).all() & (weights > 0).any(-1).all()
    aten._assert_async.msg(valid, "multinomial expects finite weights >= 0, and a positive one in each row")
    if not replacement:
        # Each category runs a race at a speed proportional to its weight.
        return (weights / _exponential(weights)).topk(count).indices.contiguous()
    edges = weights.double().cumsum(-1)
    darts = _unit(edges.new_empty((*edges.shape[:-1], count))) * edges[..., -1:]
    return torch.searchsorted(edges, darts, right=True)


@decomposes(aten.native_dropout.default)
def native_dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if not x.is_floating_point() or not 0 <= p <= 1:
        return NotImplemented
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    keep = _unit(x, torch.float32) >= p
    if not x.is_contiguous():
        keep = aten.copy.default(torch.empty_like(x, dtype=torch.bool), keep)
    return x * keep * (0.0 if p == 1 else 1 / (1 - p)), keep


@decomposes(aten.rrelu_with_noise_functional.default)
def rrelu(
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> Any:
    if not training:
        return aten.leaky_relu(x, (lower + upper) / 2), noise.clone()
    slopes = uniform(x, lower, upper, generator=generator)
    if slopes is NotImplemented:
        return NotImplemented
    slopes = torch.where(x <= 0, slopes, 1)
    return x * slopes, slopes
