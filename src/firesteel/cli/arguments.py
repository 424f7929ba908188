"""What subcommands share to refuse bad input."""

import argparse


class CommandError(Exception):
    """Ends a command with one line on standard error, and no traceback."""


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above zero, not {text!r}")
    return int(text)
