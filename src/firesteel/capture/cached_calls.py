"""What guards call for an `lru_cache`. A process that loads them needs none of the tracer, so they stand apart."""

import gc
import itertools
from typing import Any

from firesteel.core import faults
from firesteel.interpreter import MISSING

Arguments = tuple[tuple[Any, ...], tuple[tuple[str, Any], ...]]  # by position, and by keyword


def cached_result(wrapper: Any, given: Arguments) -> object:
    """Arguments that the function rejects must fail a guard. The next trace then finds where the program raises."""
    try:
        return wrapper(*given[0], **dict(given[1])) if given[1] else wrapper(*given[0])
    except Exception as error:
        faults.reraise_interruption(error)
        return MISSING


class CacheEntries:
    """A look into the cache of an `lru_cache`, which only the garbage collector is shown."""

    def __init__(self, wrapper: Any) -> None:
        parts = gc.get_referents(wrapper)[::-1]  # The cached results come first, and may be of any type.
        self._cache = next(part for part in parts if type(part) is dict and part is not vars(wrapper))
        self._separator = next(part for part in parts if type(part) is object)
        self._typed = wrapper.cache_parameters()["typed"]

    def has(self, given: Arguments) -> bool:
        args, keywords = given
        if len(args) == 1 and type(args[0]) in (int, str) and not keywords and not self._typed:
            return args[0] in self._cache
        named = (self._separator, *itertools.chain(*keywords)) if keywords else ()
        kinds = map(type, (*args, *dict(keywords).values())) if self._typed else ()
        return (*args, *named, *kinds) in self._cache
