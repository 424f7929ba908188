"""Compiles random programs and compares them with eager: values, dtypes, strides, aliasing, writes and gradients.

    PYTHONPATH=tests python -m sweeps.fuzz [--stateful] [--first SEED] [--programs N] [--device cuda] [--jobs N]

`--stateful` takes the programs of `stateful_programs` in place of those of `programs`. The state of the random number
generator, the calls of custom operators and the global modes are compared after every call.

A program that fails is cut down as far as it still fails, and printed. One that cannot be captured whole is compared
with its graph breaks, and counted.
"""

import argparse
import functools
import linecache
import re
import sys
import warnings
from typing import Any, NamedTuple

import torch
from sweeps import custom_operators, modes, programs, stateful_programs
from sweeps.comparison import PRECISION, Mismatch, compare_layouts, compare_values, require, sharing
from sweeps.isolation import outcomes

import firesteel

EXPECTED_BREAK = re.compile("^break: .*(_InferenceMode is native code|writes to an inference tensor outside)")
"""Breaks by design that stateful programs often meet, and that are not counted: `inference_mode(False)` when the
caller is in inference mode, and a custom operator's write to an inference tensor."""


class Observation(NamedTuple):
    inputs: dict[str, torch.Tensor]
    results: Any
    """The program's tensors, or the exception that it raised."""
    generator: torch.Tensor
    """The state of the random number generator after the call."""
    custom_calls: list[tuple]
    modes: list[str]


def _load(program):
    source, scope = program.source, {"__name__": "fuzzed"}
    linecache.cache["<fuzzed>"] = (len(source), None, source.splitlines(True), "<fuzzed>")
    exec(compile(source, "<fuzzed>", "exec"), scope)
    return scope


def _generator(device):
    return torch.default_generator if device == "cpu" else torch.cuda.default_generators[torch.cuda.current_device()]


def _observe(function, program, scope, call, seed):
    made = scope["inputs"](*call.sizes, call.inference)
    inputs = {name: tensor for name, tensor in made.items() if isinstance(tensor, torch.Tensor)}
    generator = _generator(program.device).manual_seed(seed)
    custom_operators.CALLS.clear()
    with modes.entered(call.modes, program.device):
        try:
            results = function(*[inputs[name] for name in program.arguments])
        except Exception as error:
            results = error
        active = modes.active(program.device)
    return Observation(inputs, results, generator.get_state(), list(custom_operators.CALLS), active)


def _gradients(observation, scope, every):
    """Of every `every`th result, so that some outputs go without a gradient."""
    leaves = [t for name, t in observation.inputs.items() if name.endswith("_base") and t.requires_grad and t.is_leaf]
    roots = [t for t in observation.results if t.requires_grad][::every]
    if not roots or not leaves:
        return []
    upstream = [scope["data"](seed, t.shape, t.dtype) for seed, t in enumerate(roots)]
    return torch.autograd.grad(roots, leaves, upstream, allow_unused=True)


def _peak(tensors):
    finite = (t.detach().double().nan_to_num(0, 0, 0).abs() for t in tensors if t is not None and t.numel())
    return max((t.max().item() for t in finite), default=0)


def _precision(program, call, tensors):
    """That of the coarsest floating-point type anywhere in the program."""
    text = "\n".join(program.setup + program.body)
    dtypes = {t.dtype for t in tensors} | {dtype for dtype in PRECISION if str(dtype) in text}
    if any(word in text for word in ("int", "bool", "float8", " > ", " == ", " <= ", ".a")):
        dtypes.add(torch.float32)  # What true division and the like make of integers.
    if {"autocast", "matmul_medium"} & set(call.modes) and any(word in text for word in ("@", "matmul", "linear")):
        dtypes.add(torch.bfloat16)
    return max(PRECISION.get(dtype, 0) for dtype in dtypes)


def _compare_effects(got, want):
    require(got.custom_calls == want.custom_calls, "calls", f"{got.custom_calls}, not {want.custom_calls}")
    require(torch.equal(got.generator, want.generator), "generator", "its state after the call is not eager's")
    require(got.modes == want.modes, "modes", f"{got.modes} are on after the call, not {want.modes}")


def _compare(got, want, program, call, scope):
    if isinstance(want.results, Exception) or isinstance(got.results, Exception):
        outcome = f"{type(got.results).__name__} ({str(got.results)[:300]}) in place of {type(want.results).__name__}"
        require(type(got.results) is type(want.results), "exception", outcome)
    _compare_effects(got, want)
    if isinstance(want.results, Exception):
        return
    names = [*(f"result {name}" for name in program.results), *(f"input {name}" for name in want.inputs)]
    ours, theirs = ([*seen.results, *seen.inputs.values()] for seen in (got, want))
    precision = _precision(program, call, theirs)
    for where, mine, eager in zip(names, ours, theirs, strict=True):
        compare_layouts(mine, eager, where)
        allowed = 0 if where.startswith("result r") else precision  # Random numbers have eager's bits.
        compare_values(mine, eager, where, allowed, allowed * max(1, _peak([eager])))
        require(mine.is_inference() == eager.is_inference(), "is_inference", f"{where}: {mine.is_inference()}")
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
    require(torch.equal(_generator(program.device).get_state(), want.generator), "generator", "the backward moved it")


def difference(program, backend="native", fullgraph=True, options=None):
    """How the compiled program differs from eager, as "kind: detail"; None if it does not."""
    scope = _load(program)
    compiled = firesteel.compile(
        scope["program"], fullgraph=fullgraph, dynamic=program.dynamic, backend=backend, options=options
    )
    for number, call in enumerate(program.calls):
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # Its gelu(inf) is NaN on AVX-512.
            want = _observe(scope["program"], program, scope, call, number)
        if isinstance(want.results, NameError):
            return None
        try:
            uncompiled_before = firesteel.stats(compiled).uncompiled_calls
            got = _observe(compiled, program, scope, call, number)
            if isinstance(got.results, firesteel.GraphBreakError):
                return difference(program, backend, False, options) or f"break: {str(got.results).splitlines()[0]}"
            _compare(got, want, program, call, scope)
            stats = firesteel.stats(compiled)
            require(not stats.faults, "fault", "the compiler failed, and fell back")
            if fullgraph and not isinstance(want.results, Exception):
                require(stats.compilations, "uncompiled", "nothing was compiled")
                require(stats.uncompiled_calls == uncompiled_before, "uncompiled", "the call ran uncompiled")
        except Mismatch as mismatch:
            return f"{mismatch} (in call {number})"
        except Exception as error:
            return f"backward: {type(error).__name__}: {str(error)[:300]} (in call {number})"
    return None


def _shrink(program, found, backend, options):
    for simpler in program.simplifications():
        still = difference(simpler, backend, options=options)
        if still and still.split(":")[0] == found.split(":")[0]:
            return _shrink(simpler, still, backend, options)
    return program, found


def check(seed, backend="native", device="cpu", varying=None, shrink=True, check_bounds=False, stateful=False):
    """None if the program of this seed agrees with eager; otherwise a report with a small program that does not."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        generate = stateful_programs.generate if stateful else programs.generate
        program = generate(seed, device) if varying is None else generate(seed, device, varying)
        options = {"check_bounds": check_bounds}
        found = difference(program, backend, options=options)
        if found and found.startswith("break:"):
            return found
        if found and shrink:
            program, found = _shrink(program, found, backend, options)
    source = program.source[program.source.index("def inputs") :]
    return found and f"{found}\n# dynamic={program.dynamic}, calls: {program.calls}\n{source}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("seeds", nargs="*", type=int, help="run just these")
    parser.add_argument("--stateful", action="store_true", help="keywords, custom and random operators, and modes")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--programs", type=int, default=20000)
    parser.add_argument("--backend", default="native")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--varying", type=float, help="the share of programs called at several sizes")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--no-shrink", action="store_true")
    parser.add_argument("--check-bounds", action="store_true", help="test every load and store of generated code")
    args = parser.parse_args()
    seeds = args.seeds or range(args.first, args.first + args.programs)
    options = dict(backend=args.backend, device=args.device, varying=args.varying, shrink=not args.no_shrink)
    options |= dict(check_bounds=args.check_bounds, stateful=args.stateful)
    failed = broken = 0
    for done, (seed, report) in enumerate(outcomes(functools.partial(check, **options), seeds, args.jobs), 1):
        if report and report.startswith("break:"):
            broken += not EXPECTED_BREAK.match(report)
            print(f"seed {seed} agrees, with a graph {report}", flush=True)
        elif report:
            failed += 1
            print(f"FAIL seed {seed}: {report}", flush=True)
        if done % 500 == 0 or done == len(seeds):
            print(f"{done} programs, {failed} mismatches, {broken} with a graph break", flush=True)
    return failed > 0 or broken > len(seeds) / 100


if __name__ == "__main__":
    sys.exit(main())
