"""Run a script, and write an HTML page about what firesteel compiled in it.

The page has a timeline, each graph break and recompilation on its source line, guards, graphs, saved tensors, kernels
with their times, and the scales of float8 layers. Arguments after the script are the script's own.
"""

import argparse
import contextlib
import os
import sys

import firesteel
from firesteel.cli.arguments import CommandError
from firesteel.cli.scripts import found_script, run_script


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", default="firesteel-report.html", help="the page (default: %(default)s)")
    parser.add_argument("--patch-torch", action="store_true", help="take the place of torch.compile, as `run` does")
    parser.add_argument("script", help="a Python file that uses firesteel.compile")
    parser.add_argument("args", nargs=argparse.REMAINDER, help="its arguments")


def run(arguments: argparse.Namespace) -> None:
    script = found_script(arguments.script)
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
        if arguments.patch_torch:
            stack.push(firesteel.patch_torch())
        run_script(script, arguments.args)
