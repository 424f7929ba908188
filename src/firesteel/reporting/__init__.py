"""`report`: one self-contained HTML page about everything that is compiled and run within a block."""

import contextlib
import os
import pathlib
import tempfile
from collections.abc import Iterator

from firesteel.core import events
from firesteel.reporting.event_log import EventLog
from firesteel.reporting.page import render

__all__ = ["report"]


@contextlib.contextmanager
def report(path: str | os.PathLike[str] = "firesteel-report.html") -> Iterator[None]:
    """Write the page when the block ends, also if it ends in an exception."""
    target = pathlib.Path(path).absolute()
    if target.is_dir():
        raise IsADirectoryError(f"the report cannot be written to {path}: it is a folder")
    if not os.access(target.parent, os.W_OK):
        raise FileNotFoundError(f"the report cannot be written to {path}: its folder is missing or read-only")
    log = EventLog()
    events.listeners.append(log.note)
    try:
        yield
    finally:
        events.listeners.remove(log.note)
        log.close()
        _write_whole(target, render(log))


def _write_whole(target: pathlib.Path, text: str) -> None:
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = pathlib.Path(folder, target.name)
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(target)
