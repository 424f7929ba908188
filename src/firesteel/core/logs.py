"""Logs by topic. `FIRESTEEL_LOG=recompiles,breaks` (or `all`) sends those topics to standard error."""

import functools
import logging
import os


@functools.cache
def topic(name: str) -> logging.Logger:
    """The logger `firesteel.<name>`; topics log at the DEBUG level."""
    logger = logging.getLogger(f"firesteel.{name}")
    if {name, "all"} & {word.strip() for word in os.environ.get("FIRESTEEL_LOG", "").split(",")}:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(f"[firesteel {name}] %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
        logger.propagate = False
    return logger
