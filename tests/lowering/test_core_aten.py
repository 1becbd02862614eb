"""Every Core ATen op whose result's shape is known without its data can be compiled."""

import torch

from torch_disc.lowering.tables import decompositions, rules

aten = torch.ops.aten

# The importer reads these from the traced types, so they leave no node.
SIZE_QUERIES = {
    aten.sym_size,
    aten.sym_stride,
    aten.sym_numel,
    aten.sym_storage_offset,
    aten.sym_is_contiguous,
}
DEPENDS_ON_DATA = {aten.nonzero, aten._local_scalar_dense}


def core_ops():
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        packet, _, overload = name.partition(".")
        if (
            namespace == "aten"
            and torch.Tag.core in (op := getattr(getattr(aten, packet), overload or "default")).tags
        ):
            yield op


def is_expanded_by_tracing(op):
    """AOTAutograd replaces mutating ops by their functional forms, and composite ones by their parts."""
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return op._schema.is_mutable or composite in op.py_kernels or op.has_kernel_for_dispatch_key(composite)


def test_each_has_a_rule_or_a_decomposition():
    ops = [op for op in core_ops() if op.overloadpacket not in SIZE_QUERIES | DEPENDS_ON_DATA]
    handled = rules().keys() | decompositions().keys()
    assert len(ops) > 150
    assert [op for op in ops if op not in handled and not is_expanded_by_tracing(op)] == []
