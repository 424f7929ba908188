"""Running a user's script in this process, as `python script.py` would."""

import os
import runpy
import sys
from collections.abc import Sequence
from typing import Any

from firesteel.cli.arguments import CommandError


def found_script(name: str) -> str:
    if not os.path.isfile(name):
        raise CommandError(f"{name}: {'this is a folder' if os.path.isdir(name) else 'no such file'}")
    return os.path.abspath(name)


def run_script(script: str, args: Sequence[str], name: str = "__main__") -> dict[str, Any]:
    """Returns the script's globals."""
    sys.argv = [script, *args]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    return runpy.run_path(script, run_name=name)
