"""Edits programs between processes that share one cache, and holds each result against eager's.

    make fuzz-edits ARGS="[PAIRS] [--seed N] [--only WORD]"

A *lane* is one program of `edited_programs.txt` with a choice at each of its places. From one process to the next,
every lane has a choice or two changed, or returns to an earlier version: that is one pair. Each process is a new
interpreter with its own hash seed, and runs all lanes, in its own order. A version that was stored whole must be loaded
when it returns, so a store that always misses fails.
"""

import argparse
import collections
import contextlib
import importlib
import json
import logging.handlers
import os
import pathlib
import random
import re
import subprocess
import sys
import tempfile
import traceback
import types

import pytest
import torch
import torch.utils.checkpoint

import firesteel

PROCESSES = 6
_MODULES = """abc builtins collections contextlib contextvars copy dataclasses decimal enum fractions functools
    importlib inspect json logging math numbers numpy operator os random re sys threading types typing weakref
    torch firesteel"""
_CHOICE = re.compile(r"<<(.*?)>>(?!>)")
# Of the call: the input's rows, whether it needs a gradient, and the options.
_CALL = [[3, 3, 5], [False, False, False, True], [{}, {}, {}, {"dynamic": True}, {"options": {"freeze": True}}]]


def _programs():
    text = pathlib.Path(__file__).with_name("edited_programs.txt").read_text()
    _, *parts = re.split(r"^## (.*)\n", re.sub(r"\bN\b", "<<0.5 | 1.5 | 1 | -0.25>>", text), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2]))


PROGRAMS = _programs()


def versions(title, count, chance):
    """Each is a text and how to call it, and differs from the one before."""
    places = [found.split(" | ") for found in _CHOICE.findall(PROGRAMS[title])]
    made = [[*map(chance.choice, places + _CALL)]]
    weights = [len(options) + 2 for options in places] + [0.4] * len(_CALL)
    while len(made) < count:
        chosen = list(chance.choice(made) if chance.random() < 0.4 else made[-1])
        if chosen == made[-1]:
            for place in chance.choices(range(len(chosen)), weights, k=chance.choice([1, 1, 1, 2])):
                chosen[place] = chance.choice((places + _CALL)[place])
        made += [chosen] * (chosen != made[-1])
    between = _CHOICE.split(PROGRAMS[title])[::2]
    texts = ["".join(a + b for a, b in zip(between, [*chosen[: len(places)], ""])) for chosen in made]
    return [(text, *chosen[len(places) :]) for text, chosen in zip(texts, made)]


def _outcome(lane, text, rows, needs_gradient, prepare):
    """All that a call of a newly made program gives and changes, and the function that was called."""
    with pytest.MonkeyPatch.context() as patch:
        program = types.ModuleType(f"lane{lane}")
        patch.setitem(sys.modules, program.__name__, program)
        names = vars(program)
        names.update({name: importlib.import_module(name) for name in _MODULES.split()})
        names.update(nn=torch.nn, F=torch.nn.functional, float8=firesteel.float8, patch=patch)
        patch.setattr(torch.utils.hooks.RemovableHandle, "next_id", 0)  # as in a process of its own
        torch.manual_seed(0)
        exec(compile(text, f"lane{lane}.py", "exec"), names)
        x, function = torch.randn(rows, 4, requires_grad=needs_gradient), prepare(program)
        with names.get("context", contextlib.nullcontext)():
            result = function(x)
            if isinstance(result, torch.Tensor) and result.requires_grad:
                result.backward(torch.ones_like(result))
    modules = [value for value in names.values() if isinstance(value, torch.nn.Module)]
    leaves = [x, names.get("weight"), *(parameter for module in modules for parameter in module.parameters())]
    return [result, names.get("state", list)(), [leaf.grad for leaf in leaves if leaf is not None]], function


def run(lane, text, rows, needs_gradient, options):
    """Compares one version with eager, and says what the store did."""

    def prepare(program):
        return firesteel.compile(program.f, **getattr(program, "OPTIONS", options))

    log, logger = logging.handlers.BufferingHandler(sys.maxsize), logging.getLogger("firesteel.cache")
    level = logger.level
    logger.addHandler(log)
    logger.setLevel(logging.DEBUG)
    try:
        got, compiled = _outcome(lane, text, rows, needs_gradient, prepare)
        wanted, _ = _outcome(lane, text, rows, needs_gradient, lambda program: program.f)
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
    except Exception:
        return {"failure": traceback.format_exc(-3) + "\n".join(record.getMessage() for record in log.buffer)}
    finally:
        logger.removeHandler(log)
        logger.setLevel(level)
    said, stats = "\n".join(record.getMessage() for record in log.buffer), firesteel.stats(compiled)
    return {
        "result": repr(wanted),
        "log": said,
        "whole": bool(stats.compilations) and not stats.uncompiled_calls and "not stored" not in said,
        "traces": stats.traces,
    }


def in_this_process(jobs, hash_seed):
    return [run(*job) for job in jobs]


def in_a_new_process(jobs, hash_seed):
    command, environment = [sys.executable, __file__, "--serve"], {**os.environ, "PYTHONHASHSEED": str(hash_seed)}
    done = subprocess.run(command, input=json.dumps(jobs), env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def sweep(titles, processes, seed, launch):
    """The failures, and counts of what happened in the pairs."""
    chance, failures, counts = random.Random(seed), [], collections.Counter()
    lanes = [versions(title, processes, chance) for title in titles]
    history = [[] for _ in lanes]
    for step in range(processes):
        order = chance.sample(range(len(lanes)), len(lanes))
        for lane, found in zip(order, launch([(lane, *lanes[lane][step]) for lane in order], step + 1), strict=True):
            version, earlier = lanes[lane][step], history[lane]
            alike = [was for old, was in zip(lanes[lane], earlier) if old == version and was.get("whole")]
            if found.get("traces") and any(was["result"] == found["result"] for was in alike):
                found["failure"] = f"it was stored, and yet is traced:\n{found['log']}"
            if "failure" in found:
                before = ["after", *lanes[lane][step - 1]] if step else []
                failures.append("\n".join(map(str, [f"## {titles[lane]}", *version, found["failure"], *before])))
            elif earlier:
                counts["traced nothing"] += found["whole"] and not found["traces"]
                counts["refused a stored form"] += "does not fit" in found["log"]
                counts["changed the result"] += found["result"] != earlier[-1].get("result")
                counts["were not stored whole"] += not found["whole"]
            earlier.append(found)
    return failures, counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs", type=int, nargs="?", default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a pattern for the titles of programs")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        torch.set_num_threads(1)
        return print("\n" + json.dumps(in_this_process(json.load(sys.stdin), None)))
    chosen = [title for title in PROGRAMS if re.search(arguments.only, title)]
    if not chosen:
        parser.error(f"no program has a title that matches {arguments.only!r}")
    count = -(-arguments.pairs // (PROCESSES - 1))
    titles = [chosen[lane % len(chosen)] for lane in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(FIRESTEEL_CACHE_DIR=folder, FIRESTEEL_STORE="1", FIRESTEEL_STRICT="1")
        failures, counts = sweep(titles, PROCESSES, arguments.seed, in_a_new_process)
    print(*failures, f"{count * (PROCESSES - 1)} pairs: {len(failures)} failures", sep="\n")
    print("; ".join(f"{number} {what}" for what, number in counts.items()))
    return bool(failures or not counts["traced nothing"])


if __name__ == "__main__":
    sys.exit(main())
