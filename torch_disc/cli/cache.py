"""`torch-disc cache`: inspect and clean the disk cache. It never runs or unpickles an entry."""

from __future__ import annotations

import argparse
import json
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from torch_disc import settings
from torch_disc.errors import ConfigurationError, DiscError
from torch_disc.runtime.cache.folder import Folder, Listing
from torch_disc.runtime.cache.trust import distrust
from torch_disc.runtime.formats.container import Container, FormatError


@dataclass(frozen=True)
class Report:
    data: Any  # for --json
    lines: Sequence[str]  # for people
    status: int = 0


def add_parser(commands: Any) -> None:
    cache = commands.add_parser("cache", help="inspect and clean the disk cache")
    cache.set_defaults(run=run, dir=None, json=False)
    actions = cache.add_subparsers(title="actions", metavar="ACTION", required=True)

    def add(name: str, action: Callable[[Folder, argparse.Namespace], Report]) -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser = actions.add_parser(name, help=action.__doc__)
        parser.set_defaults(action=action)
        _add_common_flags(parser)
        return parser

    _add_common_flags(cache)
    add("info", info)
    add("list", list_entries)
    parser = add("show", show)
    parser.add_argument("key", metavar="KEY", help="a key, or its first characters")
    parser.add_argument("--stablehlo", action="store_true", help="print the entry's module")
    add("verify", verify).add_argument("--remove", action="store_true", help="delete damaged entries")
    add("prune", prune).add_argument("--size", help="such as 500MB (default: TORCH_DISC_CACHE_SIZE)")
    add("clear", clear)


def _add_common_flags(parser: argparse.ArgumentParser) -> None:
    # With no default here, a flag before the action survives the action's own parsing.
    parser.add_argument("--dir", default=argparse.SUPPRESS, help="default: TORCH_DISC_CACHE_DIR")
    parser.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    root = settings.cache_dir(arguments.dir, "--dir")
    if root is None:
        raise ConfigurationError("This user has no home folder. Pass --dir or set TORCH_DISC_CACHE_DIR.")
    report: Report = arguments.action(Folder(root), arguments)
    for line in [json.dumps(report.data, indent=2)] if arguments.json else report.lines:
        print(line)
    return report.status


def info(folder: Folder, arguments: argparse.Namespace) -> Report:
    """where the cache is, and how full"""
    listings = folder.listings()
    mode, cap = settings.cache_mode(), settings.cache_size()
    size = sum(listing.size for listing in listings)
    kinds = dict(sorted(Counter(listing.name.kind for listing in listings).items()))
    refused = None
    if folder.root.exists():
        status = folder.root.stat()
        refused = distrust(status, status.st_uid if mode is settings.CacheMode.READONLY else None)
    data = {"dir": str(folder.root), "mode": mode, "entries": len(listings), "kinds": kinds}
    lines = [
        f"folder   {folder.root}" + (f" (not used: {refused})" if refused else ""),
        f"mode     {mode}",
        f"size     {_human(size)} of {_human(cap)}",
        f"entries  {len(listings)}",
        *(f"  {number:>6} {kind}" for kind, number in kinds.items()),
    ]
    return Report({**data, "bytes": size, "max_bytes": cap, "refused": refused}, lines)


def list_entries(folder: Folder, arguments: argparse.Namespace) -> Report:
    """every entry, most recently used first"""
    rows = [_row(listing) for listing in reversed(folder.listings())]
    lines = [f"{r['key'][:16]}  {r['kind']:<10}  {_human(r['bytes']):>10}  {r['last_used']}" for r in rows]
    return Report(rows, lines)


def show(folder: Folder, arguments: argparse.Namespace) -> Report:
    """one entry's metadata"""
    matches = [listing for listing in folder.listings() if listing.name.key.startswith(arguments.key)]
    if len(matches) != 1:
        raise DiscError(
            f"{len(matches) or 'No'} keys in {folder.root} start with {arguments.key!r}. "
            "`torch-disc cache list` shows the keys."
        )
    (listing,) = matches
    try:
        entry = _open(folder, listing)
        if arguments.stablehlo:
            text = zlib.decompress(entry.section("stablehlo.z")).decode()
            return Report({"stablehlo": text}, [text])
    except (FormatError, zlib.error) as error:
        raise DiscError(f"Cannot show {folder.path(listing.name)}: {error}.") from error
    sections = {name: len(data) for name, data in entry.sections.items()}
    data = {**_row(listing), "path": str(folder.path(listing.name)), **entry.header, "sections": sections}
    return Report(data, [line for name, value in data.items() for line in _describe(name, value)])


def verify(folder: Folder, arguments: argparse.Namespace) -> Report:
    """check every entry's checksum and name; exit with 1 if a damaged one remains"""
    listings, damaged = folder.listings(), []
    for listing in listings:
        try:
            _open(folder, listing)
        except FileNotFoundError:  # evicted meanwhile
            continue
        except (FormatError, OSError) as error:
            damaged.append({**_row(listing), "problem": str(error)})
            if arguments.remove:
                folder.remove(listing.name)
    lines = [f"{row['key']}: {row['problem']}" for row in damaged]
    lines.append(f"{len(listings)} checked, {len(damaged)} damaged" + " and removed" * arguments.remove)
    data = {"checked": len(listings), "damaged": damaged}
    return Report(data, lines, status=int(bool(damaged) and not arguments.remove))


def prune(folder: Folder, arguments: argparse.Namespace) -> Report:
    """delete the least recently used entries, down to a size"""
    size = settings.cache_size() if arguments.size is None else settings.parse_size(arguments.size, "--size")
    return _shrink(folder, size)


def clear(folder: Folder, arguments: argparse.Namespace) -> Report:
    """delete every entry"""
    return _shrink(folder, 0)


def _shrink(folder: Folder, size: int) -> Report:
    folder.sweep()
    removed = folder.prune(size)
    freed = sum(listing.size for listing in removed)
    return Report(
        {"removed": len(removed), "bytes": freed}, [f"{len(removed)} removed, {_human(freed)} freed"]
    )


def _open(folder: Folder, listing: Listing) -> Container:
    return listing.name.verify(folder.read(listing.name, administrator=folder.root.stat().st_uid))


def _row(listing: Listing) -> dict[str, Any]:
    last_used = datetime.fromtimestamp(listing.last_used).astimezone().isoformat(timespec="seconds")
    return {"key": listing.name.key, "kind": listing.name.kind, "bytes": listing.size, "last_used": last_used}


def _describe(name: str, value: Any) -> list[str]:
    if isinstance(value, dict):
        return [f"{name}:", *(f"  {part}: {item}" for part, item in value.items())]
    if isinstance(value, list):
        return [f"{name}:", *(f"  {json.dumps(item)}" for item in value)]
    return [f"{name}: {value}"]


def _human(size: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 1 << power:
            return f"{size / (1 << power):.1f} {unit}"
    return f"{size} B"
