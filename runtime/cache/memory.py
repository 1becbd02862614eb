"""The layer above the disk."""

from __future__ import annotations

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class MemoryCache(Generic[T]):
    """The `capacity` most recently used values. Safe from several threads, and in a forked child."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._renew_locks()
        os.register_at_fork(after_in_child=self._renew_locks)

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key not in self._values:
                return None
            self._values.move_to_end(key)
            return self._values[key]

    def put(self, key: Hashable, value: T) -> None:
        with self._lock:
            self._values[key] = value
            self._values.move_to_end(key)
            while len(self._values) > self.capacity:
                self._values.popitem(last=False)

    def building(self, key: Hashable) -> threading.Lock:
        """The lock that threads hold while they make this key's value."""
        with self._lock:
            return self._builders.setdefault(key, threading.Lock())

    def clear(self) -> None:
        with self._lock:
            self._values.clear()

    def _renew_locks(self) -> None:
        self._lock = threading.Lock()
        self._builders: weakref.WeakValueDictionary[Hashable, threading.Lock] = weakref.WeakValueDictionary()
