"""Show what a change did to generated code, by compiling a fixed corpus at a git revision and in the working tree.

It prints a diff of the loop IR, the LLVM IR and the Python that launches the kernels, and exits with 1 if there is one.
"""

import argparse
import difflib
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).parents[1]


def generate(sources, folder, programs):
    """Compile the corpus with the firesteel in `sources`, on an empty cache, and leave its code in `folder`."""
    with tempfile.TemporaryDirectory() as scratch:
        os.mkdir(written := os.path.join(scratch, "code"))
        environment = dict(os.environ, PYTHONPATH=str(sources), FIRESTEEL_CACHE_DIR=os.path.join(scratch, "cache"))
        corpus = ROOT / "tools" / "kernel_corpus.py"
        subprocess.run([sys.executable, corpus, written, *programs], env=environment, check=True)
        shutil.move(written, folder)


def generated_at(revision):
    """The folder with the whole corpus's code at a revision. It is kept under `build`, for the next comparison."""
    commit = git("rev-parse", "--verify", f"{revision}^{{commit}}").decode().strip()
    folder = ROOT / "build" / "kernels" / commit
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as checkout:
            subprocess.run(["tar", "-x", "-C", checkout], input=git("archive", commit, "src"), check=True)
            generate(pathlib.Path(checkout, "src"), folder, [])
    return folder


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout


def differences(before, after):
    """A unified diff for each file of `after` that is not the same in `before`."""
    for path in sorted(after.iterdir()):
        old, new = ((folder / path.name).read_text().splitlines(keepends=True) for folder in (before, after))
        if old != new:
            yield "".join(difflib.unified_diff(old, new, f"before/{path.name}", f"after/{path.name}"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", nargs="?", default="HEAD")
    parser.add_argument("--programs", nargs="+", default=[], help="names from kernel_corpus.py; by default all")
    arguments = parser.parse_args()
    before = generated_at(arguments.revision)
    with tempfile.TemporaryDirectory() as scratch:
        generate(ROOT / "src", after := pathlib.Path(scratch, "after"), arguments.programs)
        found, files = list(differences(before, after)), len(list(after.iterdir()))
    if not files:
        parser.error("the corpus has no such program")
    print(*found, f"{len(found)} of {files} files differ", sep="\n")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
