"""Which inputs a call must keep for the backward passes that may come."""

from collections.abc import Collection

from torch.autograd.graph import Node

from firesteel.torch_private import autograd
from firesteel.tracing.autodiff.results import plain_parts
from firesteel.tracing.recording import Recorder
from firesteel.tracing.recording.memory import has_value, value_of
from firesteel.tracing.recording.tape import ancestors


class Kept:
    """A backward reads only what eager's `nodes` saved, and at worst computes that again from the inputs in `read`.

    `saved` are the inputs that those nodes hold as objects. Where Python or an opaque node leaves this open,
    `is_guess` is set. Then every input counts as read, as it does where symbols may have to be had from their sources.
    """

    def __init__(self, rec: Recorder, nodes: Collection[Node], has_python: bool) -> None:
        tensors = rec.inputs.tensors
        held = [tensor for node in nodes for tensor in autograd.saved_tensors(node)]
        identities = set(map(id, held))
        self.saved = {tensor for tensor in tensors if tensor.value is not None and id(tensor.fake) in identities}
        self.is_guess = has_python or any(map(autograd.hides_saved_tensors, nodes))
        if self.is_guess or rec.tape.symbolic:
            self.read = set(tensors)
            return
        storages = {value_of(part).storage for tensor in held for part in plain_parts(tensor) if has_value(part)}
        sources = set(ancestors(storage.node for storage in storages))
        self.read = set()
        for tensor in tensors:
            direct = tensor.value is not None and (tensor.node in sources or tensor.storage in storages)
            if direct or tensor in self.saved or not self.read.isdisjoint(tensor.inner.values()):
                self.read.add(tensor)
