"""Turns a finished trace into a program that runs on real tensors and takes part in autograd."""

from firesteel.tracing.autodiff.program import Program, build, raised_after_graph

__all__ = ["Program", "build", "raised_after_graph"]
