"""What `import torch` runs, through the `torch.backends` entry point."""


def register() -> None:
    """`torch.compiler.load_cache_artifacts` rejects a whole bundle if it holds a type that it does not know,
    and it is usually called before any backend is imported."""
    import torch_disc.runtime.cache.bundles  # noqa: F401
