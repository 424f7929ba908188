"""Run a script, and write an HTML page about what firesteel compiled in it.

The page has a timeline, each graph break and recompilation on its source line, guards, graphs, saved tensors, kernels
with their times, and the scales of float8 layers. Arguments after the script are the script's own.
"""

import argparse
import contextlib
import os
import runpy
import sys

from firesteel.cli.arguments import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", default="firesteel-report.html", help="the page (default: %(default)s)")
    parser.add_argument("script", help="a Python file that uses firesteel.compile")
    parser.add_argument("args", nargs=argparse.REMAINDER, help="its arguments")


def run(arguments: argparse.Namespace) -> None:
    script = os.path.abspath(arguments.script)
    if not os.path.isfile(script):
        raise CommandError(f"{arguments.script}: no such file")
    if os.path.realpath(arguments.output) == os.path.realpath(script):
        raise CommandError(f"the report would overwrite {arguments.script}")
    from firesteel.reporting import report

    with contextlib.ExitStack() as stack:
        page = report(arguments.output)
        try:
            page.__enter__()
        except OSError as error:
            raise CommandError(str(error)) from None
        stack.callback(print, f"firesteel: wrote {arguments.output}", file=sys.stderr)
        stack.push(page)
        sys.argv = [script, *arguments.args]
        sys.path.insert(0, os.path.dirname(script))
        runpy.run_path(script, run_name="__main__")
