"""NumPy in a trace. Calls on constants are made by NumPy itself, and the rest become PyTorch's operators."""

from firesteel.capture.arrays import arithmetic  # noqa: F401  (it adds to the equivalents)
