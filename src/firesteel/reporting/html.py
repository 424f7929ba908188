"""Building HTML so that text stays text: only what `tag` returns is markup."""

import html
from collections.abc import Iterable


class Markup(str):
    __slots__ = ()


def _markup(content: object) -> str:
    if content is None or isinstance(content, Markup):
        return content or ""
    if isinstance(content, Iterable) and not isinstance(content, str):
        return "".join(map(_markup, content))
    return html.escape(str(content))


def tag(name: str, *content: object, **attributes: object) -> Markup:
    """An element. A trailing underscore is dropped from an attribute's name, as in `class_`."""
    pairs = "".join(f' {key.rstrip("_")}="{html.escape(str(value))}"' for key, value in attributes.items())
    return Markup(f"<{name}{pairs}>{_markup(content)}</{name}>")


def table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> Markup:
    head = tag("tr", (tag("th", heading) for heading in headings))
    return tag("table", head, (tag("tr", (tag("td", cell) for cell in row)) for row in rows))


def folded(summary: object, *content: object) -> Markup:
    return tag("details", tag("summary", summary), content)
