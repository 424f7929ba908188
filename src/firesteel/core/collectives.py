"""One operator for every collective of `torch.distributed` that writes its arguments.

It has effects, so each call runs once and in its turn, even on a rank that has no use for the result.
"""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.torch_private.distributed import process_group

REGATHERED = -1
"""The `meta["recompute"]` of the nodes that gather sharded parameters. A backward pass gathers them again."""


def _results(tensors: Sequence[Tensor], written: int, *_: object) -> list[Tensor]:
    return [torch.empty_like(tensor, memory_format=torch.contiguous_format) for tensor in tensors[:written]]


def _communicate(tensors: Sequence[Tensor], written: int, function: str, arguments: str, group: str) -> list[Tensor]:
    """The new contents of the first `written` tensors.

    `arguments` is a JSON object, in which `{"tensor": position}` and `{"op": name}` stand for what JSON lacks.
    """
    results = [*map(Tensor.copy_, _results(tensors, written), tensors)]
    given = [*results, *(tensor.contiguous() for tensor in tensors[written:])]

    def restore(found: dict[str, Any]) -> object:
        if found.keys() == {"op"}:
            return getattr(torch.distributed.ReduceOp, found["op"])
        return given[found["tensor"]] if found.keys() == {"tensor"} and type(found["tensor"]) is int else found

    getattr(torch.distributed, function)(**json.loads(arguments, object_hook=restore), group=process_group(group))
    return results


_LIBRARY = torch.library.Library("firesteel", "FRAGMENT")
_LIBRARY.define("collective(Tensor[] tensors, int written, str function, str arguments, str group) -> Tensor[]")
_LIBRARY.impl("collective", _communicate, "CompositeExplicitAutograd")
_LIBRARY.impl("collective", _results, "Meta")
COLLECTIVE = torch.ops.firesteel.collective.default
