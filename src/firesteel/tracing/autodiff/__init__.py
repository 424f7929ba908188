"""Turns a finished trace into a joint graph, and describes the wrapper that gives its parts their place in autograd."""

from firesteel.tracing.autodiff.backward_code import describe_backward
from firesteel.tracing.autodiff.forward_code import describe
from firesteel.tracing.autodiff.joint import Joint, neutral_modes, trace_joint

__all__ = ["Joint", "describe", "describe_backward", "neutral_modes", "trace_joint"]
