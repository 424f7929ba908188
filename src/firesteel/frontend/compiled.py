"""Pickles of compiled functions and modules call these."""

from firesteel.api.compiled import compile_function
from firesteel.api.modules import compile_module

__all__ = ["compile_function", "compile_module"]
