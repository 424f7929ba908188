"""The stored forms of one segment or backward, in the disk cache.

A form is an entry named by its contents. It is found through a small *label*, in one of a fixed number of slots that
are entries too. So every write is one atomic rename, and a race can lose a label but never mix two forms.
"""

import hashlib
import json
import time
from typing import NamedTuple

from firesteel.artifact.digests import Unstorable
from firesteel.core import cache

SLOTS = 32
_LABEL = b"firesteel label\n"
_WITHDRAWN = b"withdrawn"


class Label(NamedTuple):
    form: str  # the key of the entry
    title: str
    hint: str  # of the call that it was compiled for. Forms with the present call's hint are tried first.
    size: int
    time: float


class Shelf:
    def __init__(self, key: str) -> None:
        self._slots = [cache.key("label", key, str(number)) for number in range(SLOTS)]

    def labels(self, hint: str) -> list[Label]:
        """In the order in which to try them."""
        found = {label.form: label for label in map(read_label, self._slots) if label}
        return sorted(found.values(), key=lambda label: (label.hint != hint, -label.time))

    def put(self, title: str, hint: str, stored: bytes) -> str:
        """Returns the form's key. On a full shelf it replaces the oldest."""
        form = cache.key("form", self._slots[0], hashlib.sha256(stored).hexdigest())
        if cache.get(form) == _WITHDRAWN:
            raise Unstorable("one of its backward passes needs a trace")
        if not cache.put(form, stored):
            raise Unstorable("the cache is full, or cannot be written")
        start = int(form[:8], 16) % SLOTS  # Processes that write at once mostly pick different slots.
        slots = {slot: read_label(slot) for slot in self._slots[start:] + self._slots[:start]}

        def worth(slot: str) -> float:
            label = slots[slot]
            return -1 if label and label.form == form else label.time if label and cache.has(label.form) else 0

        label = Label(form, title, hint, len(stored), time.time())
        cache.put(min(slots, key=worth), _LABEL + json.dumps(label).encode())
        return form


def read_label(key: str) -> Label | None:
    stored = cache.get(key)
    return Label(*json.loads(stored[len(_LABEL) :])) if stored and stored.startswith(_LABEL) else None


def read_form(form: str) -> bytes | None:
    stored = cache.get(form)
    return None if stored == _WITHDRAWN else stored


def withdraw(form: str) -> None:
    """From now on it is neither loaded nor stored."""
    cache.put(form, _WITHDRAWN)


def all_labels() -> list[Label]:
    """Of every form in the cache, oldest first. This does not count as a use of them."""
    labels = (Label(*json.loads(data[len(_LABEL) :])) for data in cache.small_entries() if data.startswith(_LABEL))
    return sorted((label for label in labels if cache.has(label.form)), key=lambda label: label.time)
