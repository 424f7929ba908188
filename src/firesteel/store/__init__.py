"""Stored segments: what one process has compiled, another loads from the disk cache without tracing."""
