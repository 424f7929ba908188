"""Each operator's facts and rules, by family. Importing this package fills the registry, `core/registry.py`."""

import importlib
import pkgutil

from firesteel.core.registry import lookup

__all__ = ["lookup"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
