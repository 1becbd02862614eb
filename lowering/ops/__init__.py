"""The built-in rules, by family. Every module here is imported, so adding an op touches one file."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
