"""The file format of cache entries and bundles: a JSON header and named sections under one checksum.

    magic     8 bytes
    version   u32
    sections  each a u16 name length, a u64 data length, the name, the data; the header comes first
    checksum  SHA-256 of all the above

Integers are little-endian. Every version keeps the magic, the version field and the checksum in place.
"""

from __future__ import annotations

import hashlib
import json
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch_disc.errors import DiscError

MAGIC = b"\x89DISC\r\n\x1a"  # as in PNG: a transfer in text mode changes it
VERSION = 1

_PREAMBLE = struct.Struct("<8sI")
_LENGTHS = struct.Struct("<HQ")
_CHECKSUM_SIZE = hashlib.sha256().digest_size
_HEADER = "header"


class FormatError(DiscError):
    """Stored bytes are damaged, or are not what they were expected to be."""


@dataclass(frozen=True)
class Container:
    header: Mapping[str, Any]
    sections: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    def section(self, name: str) -> bytes:
        if name not in self.sections:
            raise FormatError(f"it has no section {name!r}")
        return self.sections[name]


def pack(container: Container) -> bytes:
    if _HEADER in container.sections:
        raise ValueError(f"The section name {_HEADER!r} is reserved.")
    header = json.dumps(dict(container.header), sort_keys=True).encode()
    pieces = [_PREAMBLE.pack(MAGIC, VERSION)]
    for name, data in {_HEADER: header, **container.sections}.items():
        label = name.encode()
        pieces += [_LENGTHS.pack(len(label), len(data)), label, data]
    checksum = hashlib.sha256()
    for piece in pieces:
        checksum.update(piece)
    return b"".join([*pieces, checksum.digest()])


def unpack(data: bytes) -> Container:
    """Verify `data`, then parse it. Whatever the bytes are, the only error is `FormatError`."""
    if len(data) < _PREAMBLE.size + _CHECKSUM_SIZE:
        raise FormatError(f"it is only {len(data)} bytes long")
    magic, version = _PREAMBLE.unpack_from(data)
    if magic != MAGIC:
        raise FormatError("it was not written by torch-disc")
    body = memoryview(data)[:-_CHECKSUM_SIZE]
    if hashlib.sha256(body).digest() != data[-_CHECKSUM_SIZE:]:
        raise FormatError("its checksum does not match")
    if version != VERSION:
        raise FormatError(f"it has format version {version}, and this torch-disc reads version {VERSION}")

    sections: dict[str, bytes] = {}
    for name, content in _split(body[_PREAMBLE.size :]):
        if name in sections:
            raise FormatError(f"it has two sections {name!r}")
        sections[name] = content
    return Container(_parse_header(sections.pop(_HEADER, b"")), sections)


def _split(rest: memoryview) -> Iterator[tuple[str, bytes]]:
    while rest:
        if len(rest) < _LENGTHS.size:
            raise FormatError("it ends inside a section's lengths")
        name_size, data_size = _LENGTHS.unpack_from(rest)
        start = _LENGTHS.size + name_size
        end = start + data_size
        if end > len(rest):
            raise FormatError("a section runs past its end")
        yield bytes(rest[_LENGTHS.size : start]).decode(errors="replace"), bytes(rest[start:end])
        rest = rest[end:]


def _parse_header(text: bytes) -> dict[str, Any]:
    try:
        header = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"its header is not JSON: {error}") from error
    if not isinstance(header, dict):
        raise FormatError("its header is not a JSON object")
    return header
