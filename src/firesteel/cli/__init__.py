"""The `firesteel` command.

Each subcommand is a module named in `COMMANDS`. Its docstring is its help, and it has `add_arguments(parser)` and
`run(arguments)`. It imports torch only inside `run`, so that `--help` is instant.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

import firesteel
from firesteel.cli.arguments import CommandError

COMMANDS = ("run", "demo", "report", "profile", "cache")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="firesteel", description=(firesteel.__doc__ or "").partition("\n")[0])
    parser.add_argument("--version", action="version", version=f"firesteel {firesteel.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"firesteel.cli.{name}")
        description = module.__doc__ or ""
        command = commands.add_parser(name, help=description.partition("\n")[0], description=description)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments) or 0
    except CommandError as error:
        print(f"firesteel: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
