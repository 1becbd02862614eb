"""Dynamo's table of backends."""

from torch._dynamo import lookup_backend

__all__ = ["lookup_backend"]
