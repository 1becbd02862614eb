"""Edits a module so that its results are written to memory that the caller gives."""

from __future__ import annotations

from collections.abc import Sequence


def with_destinations(stablehlo: str, results: Sequence[int]) -> str:
    """Add an argument to `main` for each of these results, whose memory the result is written to."""
    from jaxlib.mlir import ir
    from jaxlib.mlir._mlir_libs import _jax_mlir_ext
    from jaxlib.mlir.dialects import chlo
    from jaxlib.mlir.dialects import stablehlo as dialect

    registry, context = ir.DialectRegistry(), ir.Context(load_on_create_dialects=[])
    _jax_mlir_ext.register_dialects(registry)
    context.enable_multithreading(False)
    context.append_dialect_registry(registry)
    dialect.register_dialect(context)
    chlo.register_dialect(context)
    with context, ir.Location.unknown():
        module = ir.Module.parse(stablehlo)
        main = ir.SymbolTable(module.operation)["main"].operation
        signature = ir.TypeAttr(main.attributes["function_type"]).value
        body, returned = main.regions[0].blocks[0], signature.results
        attributes = [ir.DictAttr.get()] * len(body.arguments)
        if "arg_attrs" in main.attributes:  # which mark the inputs that are updated in place
            attributes = list(ir.ArrayAttr(main.attributes["arg_attrs"]))
        for result in results:
            body.add_argument(returned[result], ir.Location.unknown())
            number = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), result)
            attributes.append(ir.DictAttr.get({"tf.aliasing_output": number}))
        signature = ir.FunctionType.get([argument.type for argument in body.arguments], returned)
        main.attributes["function_type"] = ir.TypeAttr.get(signature)
        main.attributes["arg_attrs"] = ir.ArrayAttr.get(attributes)
        return module.operation.get_asm(enable_debug_info=True)
