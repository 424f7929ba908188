"""What native functions, and the Python functions that must not be interpreted, mean to a trace."""

from firesteel.capture.natives import (  # noqa: F401  (they fill the table)
    arrays,
    autograd,
    caches,
    classes,
    collectives,
    containers,
    copies,
    distributed,
    flex_attention,
    higher_order,
    jagged,
    messages,
    modules,
    numbers,
    objects,
    stdlib,
    tensor_calls,
    threads,
    torch_state,
    torchscript,
    transforms,
    triton_launches,
)
from firesteel.capture.natives.table import native_handler, python_handler

__all__ = ["native_handler", "python_handler"]
