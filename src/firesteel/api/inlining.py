"""Tells capture to trace through a compiled function. Whoever starts a trace imports this first."""

from firesteel.capture.natives.table import python
from firesteel.capture.natives.torch_state import inline_compiled

# A circle in name only: that module imports the compiler when it first has to trace.
python("firesteel.api.compiled", "compile_function.<locals>.compiled")(inline_compiled)
