import shutil
import subprocess
from pathlib import Path

import jaxlib
import pytest

from torch_disc.runtime.kernels import ffi

TYPES = ("S32", "S64", "F16", "F32", "BF16")


@pytest.mark.skipif(not shutil.which("c++"), reason="reading the header takes a C++ compiler")
def test_the_layout_is_that_of_the_header_that_jaxlib_ships():
    facts = [
        *(
            f"offsetof(XLA_FFI_{structure}, {field}) == {offset}"
            for structure, fields in ffi.OFFSETS.items()
            for field, offset in fields.items()
        ),
        f"XLA_FFI_API_MAJOR == {ffi.VERSION[0]} && XLA_FFI_API_MINOR >= {ffi.VERSION[1]}",
        f"XLA_FFI_Extension_Metadata == {ffi.METADATA_EXTENSION}",
        f"XLA_FFI_Error_Code_RESOURCE_EXHAUSTED == {ffi.RESOURCE_EXHAUSTED}",
        *(f"XLA_FFI_DataType_{name} == {n}" for name, n in zip(TYPES, ffi.ITEM_BYTES, strict=True)),
        "offsetof(XLA_FFI_ThreadPool_Schedule_Args, task) == 24",
        "offsetof(XLA_FFI_ThreadPool_NumThreads_Args, num_threads) == 24",
        "offsetof(XLA_FFI_Error_Create_Args, errc) == 24",
        "offsetof(XLA_FFI_Error_Destroy_Args, error) == 16",
    ]
    source = '#include "xla/ffi/api/c_api.h"\n'
    source += "using XLA_FFI_Extension_Base = decltype(XLA_FFI_Metadata_Extension::extension_base);\n"
    source += "".join(f'static_assert({fact}, "{fact}");\n' for fact in facts)
    command = [
        "c++",
        "-fsyntax-only",
        "-fpermissive",
        "-I",
        Path(jaxlib.__file__).parent / "include",
        "-xc++",
        "-",
    ]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
