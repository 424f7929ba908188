"""Time forward and backward of linear layers in float32, bfloat16 and each float8 recipe.

Each is timed eager and compiled, on the CPU, and its time is split into products, casts and the rest.
"""

import argparse

from firesteel.cli.arguments import positive_int

PRECISIONS = "float32 bfloat16 tensorwise rowwise rowwise_with_gw_hp delayed static blockwise mxfp8".split()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sizes = {
        "--tokens": (512, "rows of the input"),
        "--in-features": (1024, "inputs of the first layer"),
        "--out-features": (1024, "outputs of every layer"),
        "--layers": (1, "layers in the stack, with sigmoids between them"),
        "--steps": (5, "timed steps, of which the median counts"),
    }
    for flag, (default, meaning) in sizes.items():
        parser.add_argument(
            flag, type=positive_int, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )
    parser.add_argument(
        "--only", nargs="+", choices=PRECISIONS, default=PRECISIONS, metavar="NAME", help=f"of {', '.join(PRECISIONS)}"
    )


def run(arguments: argparse.Namespace) -> None:
    from firesteel.cli.profile_timing import time_and_show

    time_and_show(arguments)
