"""The file that holds an exported model or a reproducer: a JSON header, then aligned blocks of bytes.

docs/export.md gives the layout, which every later release must go on reading.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import secrets
import stat
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch

from torch_disc.errors import DiscError
from torch_disc.runtime.formats.container import FormatError

MAGIC = b"\x89DISCX\r\n"
VERSION = 1
ALIGNMENT = 64
MAX_HEADER_BYTES = 64 * 1024**2

_PREAMBLE = struct.Struct("<8sIQ")  # the magic, the version, the header's length
_CHECKSUM_SIZE = hashlib.sha256().digest_size

StrPath = str | os.PathLike[str]


def to_block(data: bytes | torch.Tensor) -> torch.Tensor:
    """A block is a flat uint8 tensor on the CPU. A tensor's holds its elements in row-major order."""
    if isinstance(data, bytes):
        return torch.frombuffer(bytearray(data), dtype=torch.uint8)
    dense = data.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


def to_bytes(block: torch.Tensor) -> bytes:
    return block.numpy().tobytes()


def to_tensor(block: torch.Tensor, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    if min(shape, default=0) < 0 or block.numel() != math.prod(shape) * dtype.itemsize:
        raise FormatError(
            f"a block of {block.numel()} bytes is said to hold a {dtype} of shape {list(shape)}"
        )
    return torch.empty(0, dtype=dtype, device="cpu").set_(block.untyped_storage()).resize_(tuple(shape))


def write(path: StrPath, kind: str, content: Mapping[str, Any], blocks: Sequence[torch.Tensor]) -> None:
    table = [{"size": block.numel(), "sha256": _checksum(block)} for block in blocks]
    header = json.dumps({"kind": kind, "content": content, "blocks": table}, default=_dtype_name).encode()
    if len(header) > MAX_HEADER_BYTES:
        raise DiscError(f"The description of this {kind} takes {len(header)} bytes, which no file can hold.")
    head = _PREAMBLE.pack(MAGIC, VERSION, len(header)) + header
    with replacing(path) as file:
        file.write(head + hashlib.sha256(head).digest())
        for block in blocks:
            file.write(bytes(-file.tell() % ALIGNMENT))
            file.write(block.numpy().data)


@contextlib.contextmanager
def replacing(path: StrPath) -> Iterator[BinaryIO]:
    """Whatever happens meanwhile, `path` ends up as the old file or as the whole new one."""
    final = Path(os.path.realpath(path))
    if final.exists() and not final.is_file():
        raise DiscError(f"Cannot write {os.fspath(path)}: it is a folder or a device. Give a file's name.")
    draft = final.with_name(f".torch-disc-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if final.exists():
                draft.chmod(stat.S_IMODE(final.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(final)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error  # the draft's name is no help
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def reading(path: StrPath, kind: str) -> Iterator[tuple[dict[str, Any], list[torch.Tensor]]]:
    """The verified content and blocks. Whatever the body finds wrong with them is blamed on the file."""
    try:
        with open(path, "rb") as file:
            header = _read_header(file)
            if header["kind"] != kind:
                raise FormatError(f"it holds a {header['kind']}, not a {kind}")
            blocks = _read_blocks(file, header["blocks"])
        yield header["content"], blocks
    except FormatError as error:
        raise FormatError(f"Cannot read {os.fspath(path)}: {error}.") from error
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise FormatError(f"Cannot read {os.fspath(path)}: its header is malformed ({error!r}).") from error


def _read_header(file: BinaryIO) -> dict[str, Any]:
    preamble = file.read(_PREAMBLE.size)
    if len(preamble) < _PREAMBLE.size or not preamble.startswith(MAGIC):
        raise FormatError("it is not a file that torch-disc exported, or its start is damaged")
    _, version, length = _PREAMBLE.unpack(preamble)
    if version != VERSION:
        advice = "Upgrade torch-disc to read this newer format" if version > VERSION else "It is damaged"
        raise FormatError(f"it has format version {version}, and this release reads {VERSION}. {advice}")
    if length > min(MAX_HEADER_BYTES, _remaining(file)):
        raise FormatError(f"it is damaged or cut short: its header claims to be {length} bytes long")
    text = file.read(length)
    if hashlib.sha256(preamble + text).digest() != file.read(_CHECKSUM_SIZE):
        raise FormatError("it is damaged: its header's checksum does not match")
    return json.loads(text)


def _read_blocks(file: BinaryIO, table: Sequence[Mapping[str, Any]]) -> list[torch.Tensor]:
    end = file.tell()
    for entry in table:
        if type(entry["size"]) is not int or entry["size"] < 0:
            raise FormatError(f"it lists a block of {entry['size']!r} bytes")
        end += -end % ALIGNMENT + entry["size"]
    if (length := file.tell() + _remaining(file)) != end:
        raise FormatError(f"it is damaged or cut short: it has {length} bytes instead of {end}")

    blocks = []
    for number, entry in enumerate(table):
        gap = file.read(-file.tell() % ALIGNMENT)
        # Read and not mapped, so that a model outlives whatever later happens to its file.
        with torch.inference_mode(False):
            block = torch.empty(entry["size"], dtype=torch.uint8, device="cpu")
        file.readinto(block.numpy())  # type: ignore[attr-defined]
        if any(gap) or _checksum(block) != entry["sha256"]:
            raise FormatError(f"it is damaged: the checksum of block {number} does not match")
        blocks.append(block)
    return blocks


def _checksum(block: torch.Tensor) -> str:
    return hashlib.sha256(block.numpy().data).hexdigest()


def _remaining(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size - file.tell()


def _dtype_name(value: object) -> str:
    if not isinstance(value, torch.dtype):
        raise TypeError(f"A {type(value).__name__} cannot be stored as JSON.")
    return str(value).removeprefix("torch.")
