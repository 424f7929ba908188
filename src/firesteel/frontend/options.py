"""Pickles of compiled functions and modules hold one of these."""

from firesteel.api.options import Options

__all__ = ["Options"]
