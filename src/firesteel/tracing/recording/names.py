"""The globals of generated code."""

from typing import Any, NamedTuple


class Condition(NamedTuple):
    """`template` is a Python expression with the names of inputs in braces."""

    template: str
    description: str


class Names:
    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {}
        self._known: dict[int, str] = {}

    def of(self, value: Any) -> str:
        """A global name for `value`."""
        if id(value) not in self._known:
            label = getattr(value, "__name__", None) or str(type(value).__name__)
            if type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "layout"):
                label = str(value).removeprefix("torch.")
            name = f"{label.strip('_') if label.isidentifier() else 'value'}_t{len(self.namespace)}"
            self._known[id(value)], self.namespace[name] = name, value
        return self._known[id(value)]
