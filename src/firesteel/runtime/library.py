"""The steps that a device leaves to Python, because they call a library or need a generator's state.

Each function of `FUNCTIONS` takes the options of a `LibraryCall`, and returns `step(*operands, *scalars) -> results`.
Packages hold these names and options.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from firesteel.core.code import LibraryCall
from firesteel.runtime import bernoulli
from firesteel.runtime.cuda import scaled_mm
from firesteel.torch_private.onednn import onednn_linear

LibraryStep = Callable[..., Sequence[Tensor]]


def _linear(biased: bool) -> LibraryStep:
    linear = onednn_linear()
    assert linear is not None
    return lambda left, right, *rest: (linear(left, right.t(), rest[0] if biased else None),)


FUNCTIONS: dict[str, Callable[..., LibraryStep]] = {
    "linear": _linear,
    "bernoulli": bernoulli.step,
    "scaled_mm": scaled_mm.step,
    "emulated_scaled_mm": scaled_mm.emulated_step,
    "block_scaled_mm": scaled_mm.block_step,
}


def load_call(call: LibraryCall) -> LibraryStep:
    return FUNCTIONS[call.name](*call.options, *filter(None, [call.routine]))
