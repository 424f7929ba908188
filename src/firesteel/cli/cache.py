"""Show, list or empty the disk cache.

FIRESTEEL_CACHE_DIR moves the cache, and FIRESTEEL_CACHE_MB bounds its size.
"""

import argparse
import time


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        default="list",
        choices=["list", "info", "clear"],
        help="list the stored segments (the default), show only its place and size, or remove every entry",
    )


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
    if arguments.action == "list":
        from firesteel.store.shelf import all_labels

        labels = all_labels()
        print(f"stored   {len(labels)} segments and backward passes")
        for label in labels:
            written = time.strftime("%Y-%m-%d %H:%M", time.localtime(label.time))
            print(f"  {written}  {label.size / 2**10:7.0f} KB  {label.title}")


def _megabytes(size: int) -> str:
    return f"{size / 2**20:.1f} MB"
