"""Runs a forward graph as part of autograd, from the description in `core.wrappers`."""

from firesteel.runtime.autograd.node import BackwardCompiler, load_wrapper
from firesteel.runtime.autograd.support import raised_after_graph

__all__ = ["BackwardCompiler", "load_wrapper", "raised_after_graph"]
