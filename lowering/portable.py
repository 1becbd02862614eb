"""Edits of a finished module, for export. Nothing here needs the rules or sympy."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo

from torch_disc.errors import CompileError
from torch_disc.lowering.ir.context import mlir_context
from torch_disc.lowering.ir.dtypes import ELEMENTS
from torch_disc.specs import Program, TensorSpec


def plain_text(module: str | bytes) -> str:
    """Text or bytecode, as text with no source locations."""
    with _editing():
        return ir.Module.parse(module).operation.get_asm()


def checked_text(module: bytes, outline: Program) -> str:
    """Static bytecode as text, if its signature is the outline's. Any other would be misread."""
    with _editing():
        parsed = ir.Module.parse(module)
        signature = ir.TypeAttr(_main(parsed).attributes["function_type"]).value
        sides = ("input", signature.inputs, outline.inputs), ("output", signature.results, outline.outputs)
        for side, types, specs in sides:
            if len(types) != len(specs):
                raise ValueError(f"it has {len(types)} {side}s, and not {len(specs)}")
            for number, (found, stated) in enumerate(zip(map(str, types), map(_type, specs), strict=True)):
                if found != stated:
                    raise ValueError(f"its {side} {number} is a {found}, and not a {stated}")
        return parsed.operation.get_asm()


def with_input_shapes(artifact: bytes, shapes: Sequence[Sequence[int]], integers: Mapping[int, int]) -> str:
    """Make the signature static, and some inputs constant. The shapes inside have yet to follow."""
    with _editing():
        module = _deserialize(artifact)
        body = _main(module).regions[0].blocks[0]
        for position, value in integers.items():
            _replace_by_constant(body, position, np.array(value, np.int64))
        arguments = zip(body.arguments, shapes, strict=True)
        types = ",".join(str(ir.RankedTensorType.get(list(s), x.type.element_type)) for x, s in arguments)
        if types:
            stablehlo.register_stablehlo_passes()
            pipeline = f"builtin.module(stablehlo-refine-arguments{{types='{types}'}})"
            passmanager.PassManager.parse(pipeline).run(module.operation)
        return module.operation.get_asm()


def standalone(artifact: bytes, constants: Mapping[int, np.ndarray], unused: Collection[int] = ()) -> str:
    """Text for other compilers. It loses the `unused` inputs, and those whose bits `constants` has."""
    with _editing():
        module = _deserialize(artifact)
        _call_composites(module)
        main = _main(module)
        body = main.regions[0].blocks[0]
        for position, array in constants.items():
            _replace_by_constant(body, position, array)
        for position in sorted({*constants, *unused}, reverse=True):
            body.erase_argument(position)
        results = ir.TypeAttr(main.attributes["function_type"]).value.results
        signature = ir.FunctionType.get([x.type for x in body.arguments], results)
        main.attributes["function_type"] = ir.TypeAttr.get(signature)
        module.operation.verify()
        return module.operation.get_asm()


@contextlib.contextmanager
def _editing() -> Iterator[None]:
    try:
        with mlir_context(), ir.Location.unknown():
            yield
    except (ir.MLIRError, KeyError, ValueError) as error:
        raise CompileError(
            f"The stored StableHLO is invalid, or does not match its header: {error}"
        ) from error


def _type(spec: TensorSpec) -> str:
    element = ELEMENTS[spec.dtype][0] if spec.dtype in ELEMENTS else spec.dtype
    return f"tensor<{''.join(f'{size}x' for size in spec.shape)}{element}>"


def _deserialize(artifact: bytes) -> ir.Module:
    return stablehlo.deserialize_portable_artifact(ir.Context.current, artifact)


def _main(module: ir.Module) -> Any:
    return ir.SymbolTable(module.operation)["main"].operation


def _replace_by_constant(body: ir.Block, position: int, array: np.ndarray) -> None:
    argument = body.arguments[position]
    element, shape = argument.type.element_type, argument.type.shape
    with ir.InsertionPoint.at_block_begin(body):
        if array.dtype == np.bool_:  # MLIR's raw layout of i1 differs between releases
            narrow = stablehlo.constant(ir.DenseElementsAttr.get(array.view(np.int8)))
            constant = stablehlo.convert(argument.type, narrow)
        else:
            constant = stablehlo.constant(ir.DenseElementsAttr.get(array, type=element, shape=shape))
    argument.replace_all_uses_with(constant)


def _call_composites(module: ir.Module) -> None:
    """A composite is a call under a name that only some compilers know."""
    composites = []

    def visit(operation: Any) -> Any:
        if operation.name == "stablehlo.composite":
            composites.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    for composite in composites:
        call = ir.Operation.create(
            "func.call",
            results=[result.type for result in composite.results],
            operands=list(composite.operands),
            attributes={"callee": composite.attributes["decomposition"]},
            ip=ir.InsertionPoint(composite),
        )
        for old, new in zip(composite.results, call.results, strict=True):
            old.replace_all_uses_with(new)
        composite.erase()
