"""The stored formats that the cache, exports and reproducers share."""
