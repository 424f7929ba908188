"""Train a small byte-level transformer in float8, beside the same model in uncompiled float32.

It shows the losses, the compile time, the tokens per second and a sample of generated text. Nothing is downloaded.
"""

import argparse
from pathlib import Path

from firesteel.cli.arguments import CommandError, positive_int

CONTEXT = 64  # Bytes per sequence.
SHORTEST_TEXT = 4 * CONTEXT
LONGEST_TEXT = 2**28  # No run of the demo could see more.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=positive_int, default=200, metavar="N", help="training steps (default: 200)")
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="what to learn (default: Python's language reference)"
    )


def run(arguments: argparse.Namespace) -> None:
    text = read_text(arguments.text)
    from firesteel.cli.demo_training import train_and_show

    train_and_show(text, CONTEXT, arguments.steps)


def read_text(path: Path | None) -> bytes:
    if path is None:
        try:
            from pydoc_data.topics import topics
        except ImportError:
            raise CommandError("this Python comes without its documentation: give a file with --text") from None
        return "\n".join(topics.values()).encode()
    try:
        with path.open("rb") as file:
            text = file.read(LONGEST_TEXT)
    except OSError as error:
        raise CommandError(f"cannot read {str(path)!r}: {error.strerror}") from None
    if not text:
        raise CommandError(f"{str(path)!r} is empty")
    if len(text) < SHORTEST_TEXT:
        raise CommandError(f"{str(path)!r} is too short: it has {len(text)} bytes, and {SHORTEST_TEXT} are needed")
    return text
