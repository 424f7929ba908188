"""Loops as lowerings write them, before fusion turns them into the kernels of `core.ir`."""
