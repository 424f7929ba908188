"""Convolutions of one to three dimensions, forward and backward, on channels-last tensors."""

from firesteel.devices.cpu.gemm.convolution.binding import BINDERS
from firesteel.devices.cpu.gemm.convolution.matching import match, match_backward

__all__ = ["BINDERS", "match", "match_backward"]
