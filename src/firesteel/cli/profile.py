"""Show the time of each kernel of a script or model beside its source lines, or time the float8 recipes.

With no script, it times forward and backward of linear layers in float32, bfloat16 and each float8 recipe, eager and
compiled, on the CPU, and splits each time into products, casts and the rest.
"""

import argparse
import os

from firesteel.cli.arguments import positive_int
from firesteel.cli.scripts import found_script

PRECISIONS = "float32 bfloat16 tensorwise rowwise rowwise_with_gw_hp delayed static blockwise mxfp8".split()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sizes = {
        "--tokens": (512, "rows of the input"),
        "--in-features": (1024, "inputs of the first layer"),
        "--out-features": (1024, "outputs of every layer"),
        "--layers": (1, "layers in the stack, with sigmoids between them"),
        "--steps": (5, "calls of a model, or timed steps of the layers"),
        "--top": (20, "kernels to show"),
    }
    for flag, (default, meaning) in sizes.items():
        parser.add_argument(
            flag, type=positive_int, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )
    parser.add_argument(
        "--only", nargs="+", choices=PRECISIONS, default=PRECISIONS, metavar="NAME", help=f"of {', '.join(PRECISIONS)}"
    )
    parser.add_argument("script", nargs="?", help="a Python file, or FILE:FUNCTION that returns (model, inputs)")
    parser.add_argument("args", nargs=argparse.REMAINDER, help="its arguments")


def run(arguments: argparse.Namespace) -> None:
    if arguments.script is not None:
        file, _, function = arguments.script.rpartition(":")
        if os.path.exists(arguments.script) or not (file and function.isidentifier()):
            file, function = arguments.script, ""
        script = found_script(file)
        from firesteel.cli.profile_script import profile_script

        return profile_script(script, function, arguments)
    from firesteel.cli.profile_timing import time_and_show

    time_and_show(arguments)
