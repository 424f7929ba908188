"""Measures firesteel beside eager PyTorch and torch.compile, and prints Markdown tables."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import decoding, memory, report, roofline, serving, sharding, steps
from benchmarks.worker import EAGER, OURS, PEER
from benchmarks.workloads import WORKLOADS

SECTIONS = ("serving", "roofline", "memory", "scaling", "sharding", "decoding", "perplexity")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    known = [*WORKLOADS, *SECTIONS]
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"what to measure (default: all): {', '.join(known)}")
    parser.add_argument("--no-peer", action="store_true", help="leave out torch.compile and the other runtimes")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the workloads' speed-ups as an SVG file")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"unknown benchmark {unknown[0]!r}; choose from {', '.join(known)}")
    names = arguments.names or known
    workloads = [name for name in names if name in WORKLOADS]
    if arguments.chart and not (workloads and arguments.chart.parent.is_dir()):
        parser.error("--chart needs at least one workload, and a file in a folder that exists")
    compilers = [OURS] if arguments.no_peer else [OURS, PEER]

    print(report.hardware(), end="\n\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        cache = Path(folder)
        if workloads:
            results = steps.run(workloads, compilers, cache)
            print("", steps.render(results), "", sep="\n", flush=True)
            if arguments.chart:
                speedups = {
                    name: {who: figures[EAGER]["step"] / own["step"] for who, own in figures.items()}
                    for name, figures in results.items()
                }
                arguments.chart.write_text(report.chart("Steps per second, relative to eager", speedups))
        if "serving" in names and not arguments.no_peer:
            print(serving.run(cache), end="\n\n", flush=True)
        if "roofline" in names:
            print(roofline.run(), end="\n\n", flush=True)
        if "memory" in names:
            print(memory.peak(compilers, cache), memory.saved(), sep="\n\n", end="\n\n", flush=True)
        if "scaling" in names:
            print(*(memory.scaling(cache, trains) for trains in (True, False)), sep="\n\n", end="\n\n", flush=True)
        if "sharding" in names and sys.platform == "linux":
            print(sharding.run(cache), end="\n\n", flush=True)
    if "decoding" in names:
        print(decoding.speed(), end="\n\n", flush=True)
    if "perplexity" in names:
        print(decoding.perplexity())


if __name__ == "__main__":
    main()
