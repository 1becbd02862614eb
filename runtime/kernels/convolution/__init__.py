"""The convolutions that are no single product."""
