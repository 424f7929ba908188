"""Compiles random programs and compares them with eager: values, dtypes, strides, aliasing, writes and gradients.

    PYTHONPATH=tests python -m sweeps.fuzz [--first SEED] [--programs N] [--backend NAME] [--device cuda] [--jobs N]

A program that fails is cut down as far as it still fails, and printed. One that cannot be captured whole is compared
with its graph breaks, and counted.
"""

import argparse
import functools
import linecache
import sys
import warnings
from typing import Any, NamedTuple

import torch
from sweeps.comparison import PRECISION, Mismatch, compare_layouts, compare_values, require, sharing
from sweeps.isolation import outcomes
from sweeps.programs import generate

import firesteel


class Observation(NamedTuple):
    inputs: dict[str, torch.Tensor]
    results: Any
    """The program's tensors, or the exception that it raised."""


def _load(program):
    source, scope = program.source, {"__name__": "fuzzed"}
    linecache.cache["<fuzzed>"] = (len(source), None, source.splitlines(True), "<fuzzed>")
    exec(compile(source, "<fuzzed>", "exec"), scope)
    return scope


def _observe(function, program, scope, sizes):
    inputs = {name: made for name, made in scope["inputs"](*sizes).items() if isinstance(made, torch.Tensor)}
    try:
        return Observation(inputs, function(*[inputs[name] for name in program.arguments]))
    except Exception as error:
        return Observation(inputs, error)


def _gradients(observation, scope, every):
    """Of every `every`th result, so that some outputs go without a gradient."""
    leaves = [t for name, t in observation.inputs.items() if name.endswith("_base") and t.requires_grad and t.is_leaf]
    roots = [t for t in observation.results if t.requires_grad][::every]
    if not roots:
        return []
    upstream = [scope["data"](seed, t.shape, t.dtype) for seed, t in enumerate(roots)]
    return torch.autograd.grad(roots, leaves, upstream, allow_unused=True)


def _peak(tensors):
    finite = (t.detach().double().nan_to_num(0, 0, 0).abs() for t in tensors if t is not None and t.numel())
    return max((t.max().item() for t in finite), default=0)


def _precision(program, tensors):
    """That of the coarsest floating-point type anywhere in the program."""
    text = "\n".join(program.setup + program.body)
    dtypes = {t.dtype for t in tensors} | {dtype for dtype in PRECISION if str(dtype) in text}
    if any(word in text for word in ("int", "bool", "float8", " > ", " == ", " <= ", ".a")):
        dtypes.add(torch.float32)  # What true division and the like make of integers.
    return max(PRECISION.get(dtype, 0) for dtype in dtypes)


def _compare(got, want, program, scope):
    if isinstance(want.results, Exception) or isinstance(got.results, Exception):
        outcome = f"{type(got.results).__name__} ({str(got.results)[:300]}) in place of {type(want.results).__name__}"
        require(type(got.results) is type(want.results), "exception", outcome)
        return
    names = [*(f"result {name}" for name in program.results), *(f"input {name}" for name in want.inputs)]
    ours, theirs = ([*seen.results, *seen.inputs.values()] for seen in (got, want))
    precision = _precision(program, theirs)
    for where, mine, eager in zip(names, ours, theirs, strict=True):
        compare_layouts(mine, eager, where)
        compare_values(mine, eager, where, precision, precision * max(1, _peak([eager])))
        require(mine.requires_grad == eager.requires_grad, "requires_grad", where)
    require(sharing(ours) == sharing(theirs), "aliasing", f"{sharing(ours)}, not {sharing(theirs)}, for {names}")
    every = 1 + len(program.body) % 2
    try:
        wanted = _gradients(want, scope, every)
    except RuntimeError:
        return  # The program wrote to something that its own backward needs.
    scale = max(1, _peak(wanted), _peak(want.results))
    for index, (mine, eager) in enumerate(zip(_gradients(got, scope, every), wanted, strict=True)):
        require((mine is None) == (eager is None), "gradient", f"number {index} is None on one side only")
        if eager is not None:
            require(mine.dtype == eager.dtype, "dtype", f"gradient {index} is {mine.dtype}, not {eager.dtype}")
            compare_values(mine, eager, f"gradient {index}", precision, precision * scale)


def difference(program, backend="native", fullgraph=True, options=None):
    """How the compiled program differs from eager, as "kind: detail"; None if it does not."""
    scope = _load(program)
    compiled = firesteel.compile(scope["program"], fullgraph=fullgraph, backend=backend, options=options)
    for sizes in program.calls:
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # Its gelu(inf) is NaN on AVX-512.
            want = _observe(scope["program"], program, scope, sizes)
        if isinstance(want.results, NameError):
            return None
        try:
            got = _observe(compiled, program, scope, sizes)
            if isinstance(got.results, firesteel.GraphBreakError) and not isinstance(want.results, Exception):
                return difference(program, backend, False, options) or f"break: {str(got.results).splitlines()[0]}"
            _compare(got, want, program, scope)
            ran = isinstance(want.results, Exception) or firesteel.stats(compiled).compilations
            require(ran or not fullgraph, "uncompiled", "nothing was compiled")
        except Mismatch as mismatch:
            return f"{mismatch} (a, b, c = {sizes})"
        except Exception as error:
            return f"backward: {type(error).__name__}: {str(error)[:300]} (a, b, c = {sizes})"
    return None


def _shrink(program, found, backend, options):
    for simpler in program.simplifications():
        still = difference(simpler, backend, options=options)
        if still and still.split(":")[0] == found.split(":")[0]:
            return _shrink(simpler, still, backend, options)
    return program, found


def check(seed, backend="native", device="cpu", varying=0.1, shrink=True, check_bounds=False):
    """None if the program of this seed agrees with eager; otherwise a report with a small program that does not."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = generate(seed, device, varying)
        options = {"check_bounds": check_bounds}
        found = difference(program, backend, options=options)
        if found and found.startswith("break:"):
            return found
        if found and shrink:
            program, found = _shrink(program, found, backend, options)
    return found and f"{found}\n# calls: {program.calls}\n{program.source[program.source.index('def inputs') :]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("seeds", nargs="*", type=int, help="run just these")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--programs", type=int, default=20000)
    parser.add_argument("--backend", default="native")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--varying", type=float, default=0.1, help="the share of programs called at several sizes")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--no-shrink", action="store_true")
    parser.add_argument("--check-bounds", action="store_true", help="test every load and store of generated code")
    args = parser.parse_args()
    seeds = args.seeds or range(args.first, args.first + args.programs)
    options = dict(backend=args.backend, device=args.device, varying=args.varying, shrink=not args.no_shrink)
    options["check_bounds"] = args.check_bounds
    failed = broken = 0
    for done, (seed, report) in enumerate(outcomes(functools.partial(check, **options), seeds, args.jobs), 1):
        if report and report.startswith("break:"):
            broken += 1
            print(f"seed {seed} agrees, with a graph {report}", flush=True)
        elif report:
            failed += 1
            print(f"FAIL seed {seed}: {report}", flush=True)
        if done % 500 == 0 or done == len(seeds):
            print(f"{done} programs, {failed} mismatches, {broken} with a graph break", flush=True)
    return failed > 0 or broken > len(seeds) / 100


if __name__ == "__main__":
    sys.exit(main())
