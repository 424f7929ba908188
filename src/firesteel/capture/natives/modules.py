"""Looking up the parameters, buffers and children of a module, which is half of the Python that a model runs."""

from __future__ import annotations

import collections
import types
from typing import TYPE_CHECKING, Any

from firesteel.capture.natives.table import Args, Kwargs, python
from firesteel.interpreter import MISSING
from firesteel.torch_private.controls import MEMBER_TABLES, searches_member_tables

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer


@python("torch.nn.modules.module", "Module.__getattr__")
def _member(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """It makes the reads that the bytecode would. Whatever is out of the ordinary is left to the bytecode."""
    (module, name), heap = args, tracer.heap
    if type(name) is not str or not searches_member_tables(function.__code__) or not _has_plain_dict(tracer, module):
        return MISSING
    attributes = tracer.dict_of(module)
    for table_name in MEMBER_TABLES:
        table = heap.get_item(attributes, table_name)
        if type(table) is not dict and type(table) is not collections.OrderedDict:
            break
        if (found := heap.get_item(table, name)) is not MISSING:
            return found
    return MISSING


def _has_plain_dict(tracer: Tracer, module: object) -> bool:
    """Whether `module.__dict__` runs no Python."""
    cls = type(module)
    is_plain = tracer.class_attribute(cls, "__getattribute__") is object.__getattribute__
    return is_plain and type(tracer.class_attribute(cls, "__dict__")) is types.GetSetDescriptorType
