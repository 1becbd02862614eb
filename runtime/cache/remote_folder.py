"""The files of a store that machines share. Failures raise here; `remote` decides how to carry on.

    URL/ab....KIND.disc   an HMAC-SHA256 of the file's name and the entry, then the entry

Nothing of a file is parsed until its signature holds, so to write to the store is not enough to run code.
"""

from __future__ import annotations

import base64
import contextlib
import hmac
import os
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar
from urllib.parse import parse_qsl, unquote_to_bytes, urlsplit

from torch_disc.errors import DiscError
from torch_disc.runtime.cache.folder import Listing, Name
from torch_disc.runtime.formats.container import FormatError
from torch_disc.settings import RemoteCache

T = TypeVar("T")

_LOGIN = re.compile(r"://([^/]*:.*@)")
_BAD_LOGIN = "it cannot read the login in its URL: percent-encode that, or use the file system's own settings"
_SIGNATURE_SIZE = 32
_CONTEXT = b"torch-disc remote cache entry 1"  # a signature made for another purpose never fits
_TIME_FIELDS = (
    "mtime",
    "LastModified",
    "last_modified",
    "updated",
    "created",
)  # each file system has its own


class RemoteError(DiscError):
    """The store failed. The message holds no credentials."""


@dataclass(frozen=True)
class RemoteFolder:
    """Any method may hang for as long as the store does: call it through `within`, or in the background."""

    settings: RemoteCache

    def __str__(self) -> str:
        return self.settings.shown_url

    @property
    def _is_web(self) -> bool:
        return self.settings.url.startswith(("http://", "https://"))

    def read(self, name: Name) -> bytes | None:
        """An entry that a holder of the secret wrote under this name, or None if there is no such file."""
        with self._connected() as (files, root):
            try:
                signed = files.cat_file(f"{root}/{name}")
            except FileNotFoundError:
                return None
        data = signed[_SIGNATURE_SIZE:]
        if not hmac.compare_digest(signed[:_SIGNATURE_SIZE], self._signature(name, data)):
            raise FormatError("its signature does not match")
        return bytes(data)

    def write(self, name: Name, data: bytes) -> None:
        signed = self._signature(name, data) + data
        with self._connected() as (files, root):
            # These are the object stores. A put is atomic there, and to make a folder is to make a bucket.
            if files.async_impl:
                query = {"params": files.kwargs["params"]} if self._is_web else {}  # its put forgets them
                files.pipe_file(f"{root}/{name}", signed, **query)
                return
            files.makedirs(root, exist_ok=True)
            unfinished = f"{root}/{name.key}.{os.urandom(8).hex()}.tmp"
            try:
                files.pipe_file(unfinished, signed)
                files.mv(unfinished, f"{root}/{name}")
            except Exception:
                if files.exists(unfinished):
                    files.rm_file(unfinished)
                raise

    def remove(self, name: Name) -> None:
        with self._connected() as (files, root), contextlib.suppress(FileNotFoundError):
            files.rm_file(f"{root}/{name}")

    def exists(self) -> bool:
        with self._connected() as (files, root):
            return self._is_web or bool(files.exists(root))  # a web server need not answer for a folder

    def listings(self) -> list[Listing]:
        """Every entry, oldest upload first. Files that we did not name are not entries."""
        with self._connected() as (files, root):
            try:
                details = files.ls(root, detail=True)
            except FileNotFoundError:
                return []
            finally:
                files.invalidate_cache(root)  # or it would answer later reads from this listing
        found = [
            Listing(name, int(detail.get("size") or 0), _upload_time(detail))
            for detail in details
            if (name := Name.parse(detail["name"].rpartition("/")[2]))
        ]
        return sorted(found, key=lambda listing: listing.last_used)

    def _signature(self, name: Name, data: bytes) -> bytes:
        signature = hmac.new(self.settings.secret, b"%s\0%s\0" % (_CONTEXT, str(name).encode()), "sha256")
        signature.update(data)
        return signature.digest()

    @contextlib.contextmanager
    def _connected(self) -> Iterator[tuple[Any, str]]:
        """fsspec keeps the connection: one for each process, or for each thread where it must."""
        try:
            import fsspec

            url, options = _split_web_url(self.settings.url) if self._is_web else (self.settings.url, {})
            files, root = fsspec.url_to_fs(url, **options)
            if (login := _LOGIN.search(url)) and login[1] in root:  # it would be logged, and sent, as a path
                raise RemoteError(_BAD_LOGIN)
            yield files, root.rstrip("/")
        except RemoteError:
            raise
        except Exception as error:  # each file system has exceptions of its own
            raise RemoteError(self._describe(error)) from None

    def _describe(self, error: Exception) -> str:
        kind = type(error).__name__
        if self.settings.shown_url == self.settings.url or isinstance(error, ImportError):
            return f"{kind}: {error}"
        # A message may quote any piece of the URL, in any encoding.
        number, status = getattr(error, "errno", None), getattr(error, "status", None)
        if isinstance(status, int):
            return f"{kind}: status {status}"
        return f"{kind}: {os.strerror(number)}" if isinstance(number, int) and number > 0 else kind


def within(seconds: float, operation: Callable[[], T]) -> T:
    """Run it on a thread that can be abandoned, since few file systems can be given a deadline."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(operation())
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run, name="torch-disc-remote", daemon=True).start()
    except RuntimeError as error:
        raise RemoteError(str(error)) from None
    if not wait([outcome], seconds).done:
        raise RemoteError("it is slower than TORCH_DISC_REMOTE_CACHE_TIMEOUT allows")
    return outcome.result()


def _split_web_url(url: str) -> tuple[str, dict[str, Any]]:
    """fsspec logs the address of each HTTP request, so a password or a token must travel beside it."""
    parts = urlsplit(url)
    if "@" not in parts.netloc and _LOGIN.search(url):
        raise RemoteError(_BAD_LOGIN)
    user, _, host = parts.netloc.rpartition("@")
    options: dict[str, Any] = {"params": parse_qsl(parts.query, keep_blank_values=True)}
    if user:
        login = unquote_to_bytes(user if ":" in user else f"{user}:")
        options["client_kwargs"] = {"headers": {"Authorization": f"Basic {base64.b64encode(login).decode()}"}}
    return f"{parts.scheme}://{host}{parts.path}", options


def _upload_time(detail: dict[str, Any]) -> float:
    for field in _TIME_FIELDS:
        value = detail.get(field)
        if isinstance(value, datetime):
            return value.timestamp()
        if isinstance(value, int | float):
            return value
    return 0.0
