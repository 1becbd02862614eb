"""Stands in for the vendor's native code: a PrivateUse1 device that can only hold data, and its plugin."""

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from torch_disc.runtime.xla import pjrt

_setup_privateuseone_for_python_backend("abacus")
library = torch.library.Library("aten", "IMPL", "PrivateUse1")


def plugin_client(name, path, options):
    assert (name, path) == ("abacus", "libpjrt_abacus.so")
    return pjrt.cpu_device(1).client


def on_host(x):
    if x.is_cpu:
        return x
    storage = vars(x.untyped_storage())["host"]
    return torch.empty(0, dtype=x.dtype).set_(storage, x.storage_offset(), x.shape, x.stride())


def allocate(host):
    x, memory = torch._C._acc.create_empty_tensor([0], host.dtype), host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), x.device, memory.nbytes())
    vars(storage)["host"] = memory
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
        CPU, x, storage, 0, host.shape, host.stride()
    )
    return x


def empty(size, dtype=None, memory_format=None, **_):
    return allocate(torch.empty(size, dtype=dtype, memory_format=memory_format))


def empty_strided(size, stride, dtype=None, **_):
    return allocate(torch.empty_strided(size, stride, dtype=dtype))


def copy_from(source, destination, non_blocking=False):
    on_host(destination).copy_(on_host(source))
    return destination


CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
pjrt.plugin_client = plugin_client
library.impl("empty.memory_format", empty)
library.impl("empty_strided", empty_strided)
library.impl("_copy_from", copy_from)
library.impl("_local_scalar_dense", lambda x: on_host(x).item())
library.impl("fill_.Scalar", lambda x, value: (on_host(x).fill_(value), x)[1])
for view in (torch.ops.aten.as_strided.default, torch.ops.aten.view.default):
    library.impl(view, lambda *args, view=view: view.redispatch(CPU, *args))  # these touch no data
