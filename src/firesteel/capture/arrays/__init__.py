"""NumPy in a trace. Calls on constants are made by NumPy itself, and the rest become PyTorch's operators."""

from firesteel.capture.arrays import arithmetic, statistics  # noqa: F401  (they add to the equivalents)
