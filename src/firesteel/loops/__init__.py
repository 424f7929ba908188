"""Lowers ATen graphs to fused loops, for any device."""
