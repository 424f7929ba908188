"""Run the example of docs/walkthrough.md, and write what each stage made of it into that page.

A dump replaces the `text` block that follows the comment `<!-- dump: NAME -->`.
"""

import contextlib
import logging.handlers
import pathlib
import re

import firesteel
from firesteel.core import events, logs
from firesteel.passes import Partition
from firesteel.reporting.listing import listing

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "walkthrough.md"
DUMP = re.compile(r"(<!-- dump: ([\w ]+) -->\n```text\n).*?^```$", re.MULTILINE | re.DOTALL)


@contextlib.contextmanager
def logged(topic):
    logger, handler = logs.topic(topic), logging.handlers.BufferingHandler(1000)
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def dumps(page):
    example = re.search(r"^```python\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)[1]
    names, seen = {"__name__": "example"}, []
    events.listeners.append(seen.append)
    try:
        with logged("kernels") as kernels, logged("segments") as segments:
            exec(compile(example, "example.py", "exec"), names)
    finally:
        events.listeners.remove(seen.append)
    cut = next(event for event in seen if isinstance(event, events.Stage) and isinstance(event.result, Partition))
    joint, forward, backward = cut.args[0], cut.result.forward, cut.result.backward
    gemm, loops, launch = (record.getMessage() for record in kernels[:3])
    # The guards on global modes vary with PyTorch's version, and the generated names with their number.
    guards = firesteel.explain(names["model"])(names["x"], names["weight"], []).guards
    segment = re.sub(r"\bk\d+_", "", segments[0].getMessage()).splitlines()[1:]
    checks = [place for place, line in enumerate(segment) if "Miss(" in line]
    segment = "\n".join([segment[0], "    ...", *segment[checks[-3] :]])
    return {
        "guards": "\n".join(guard for guard in guards if re.match(r"(x|log|example\.model)\b", guard)),
        "joint": listing(joint, "joint"),
        "partition": f"{listing(forward, 'forward')}\n\n{listing(backward, 'backward')}",
        "schedule": f"{gemm}\n\n{loops}",
        "launch": launch,
        "segment": renumbered(re.sub(r"Miss\(\d+", "Miss(...", segment)),
    }


def renumbered(text):
    numbers = {}
    return re.sub(r"\bv\d+\b", lambda name: f"v{numbers.setdefault(name[0], len(numbers))}", text)


def refreshed(page):
    made = dumps(page)
    assert list(made) == [name for _, name in DUMP.findall(page)], "the page has other dumps than this tool makes"
    return DUMP.sub(lambda block: f"{block[1]}{made[block[2]].rstrip()}\n```", page)


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text()))
