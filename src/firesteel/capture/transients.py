"""Leaving out the writes that a later write of the same segment undoes.

Programs set a shared flag and put it back, some of them only while they are being compiled. A segment commits both
writes after its graph, when nothing of its own needs the first. Only another thread could see it, and an interruption
between the two would leave it behind.
"""

import contextvars
import dataclasses
import types
from collections.abc import Hashable

from firesteel.capture.heap import Effect
from firesteel.interpreter import MISSING, Call, Host

_SETTERS = (dict.__setitem__, type.__setattr__, types.MemberDescriptorType.__set__)
# These neither read what the setters write, nor run the user's code.
_BLIND = (list.append, contextvars.ContextVar.set, contextvars.ContextVar.reset)


def without_transient_writes(effects: list[Effect]) -> list[Effect]:
    kept: list[Effect] = []
    overwritten: dict[Hashable, Call] = {}
    for effect in reversed(effects):
        call = effect.call
        place = _place(call)
        if place is None:
            if not any(call.function is blind for blind in _BLIND):
                overwritten.clear()
            kept.append(effect)
        elif place not in overwritten:
            overwritten[place] = call
            kept.append(effect)
        elif call.function is dict.__setitem__:  # a new key still takes its turn in the dict's order
            kept.append(dataclasses.replace(effect, call=Call(dict.setdefault, overwritten[place].args)))
    return kept[::-1]


def _place(call: Call) -> Hashable | None:
    """The entry, attribute, slot or cell that a call sets to its last argument, if that is all it does."""
    sets_cell = type(call.function) is types.MethodType and call.function.__func__ is Host.write_cell
    if not (sets_cell or any(call.function is setter for setter in _SETTERS)) or call.args[-1] is MISSING:
        return None
    return tuple((part,) if type(part) in (str, int) else id(part) for part in call.args[:-1])
