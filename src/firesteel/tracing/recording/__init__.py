"""Runs torch functions on fake tensors and records them as functional ATen operations."""

from firesteel.tracing.recording import data_dependent, draws, dropout, rewrites, spectra, tangents  # noqa: F401
from firesteel.tracing.recording.errors import Unsupported, is_wrong_guess
from firesteel.tracing.recording.recorder import Recorder

__all__ = ["Recorder", "Unsupported", "is_wrong_guess"]
