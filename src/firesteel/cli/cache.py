"""Show or empty the disk cache of machine code.

FIRESTEEL_CACHE_DIR moves the cache, and FIRESTEEL_CACHE_MB bounds its size.
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["info", "clear"], help="show its place and size, or remove every entry")


def run(arguments: argparse.Namespace) -> None:
    from firesteel.core import cache

    info = cache.info()
    if arguments.action == "clear":
        cache.clear()
        left = cache.info()
        print(
            f"removed {info.entries - left.entries} entries ({_megabytes(info.size - left.size)}) from {info.directory}"
        )
        return
    print(f"folder   {info.directory}")
    print(f"entries  {info.entries}")
    print(f"size     {_megabytes(info.size)} of {_megabytes(info.limit)}{'' if info.limit else ' (the cache is off)'}")


def _megabytes(size: int) -> str:
    return f"{size / 2**20:.1f} MB"
