"""Run a script or module, with firesteel in the place of torch.compile.

Arguments after the script are the script's own.
"""

import argparse
import importlib.util
import os
import runpy
import sys

import firesteel
from firesteel.cli.arguments import CommandError
from firesteel.cli.scripts import found_script, run_script


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module by its name, as python -m does")
    parser.add_argument("script", help="a Python file, or with -m a module")
    parser.add_argument("args", nargs=argparse.REMAINDER, help="its arguments")


def run(arguments: argparse.Namespace) -> None:
    """The patch is never undone, since the script's threads and exit handlers outlive this call."""
    name = arguments.script
    if not arguments.is_module:
        script = found_script(name)
        firesteel.patch_torch()
        run_script(script, arguments.args)
        return
    sys.path.insert(0, os.getcwd())
    package = name.partition(".")[0]
    if not package or importlib.util.find_spec(package) is None:
        raise CommandError(f"{name}: no such module")
    firesteel.patch_torch()
    sys.argv = [name, *arguments.args]
    runpy.run_module(name, run_name="__main__", alter_sys=True)
