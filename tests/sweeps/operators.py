"""Compiles each operator in PyTorch's OpInfo database on its own samples, and compares it with eager.

    PYTHONPATH=tests python -m sweeps.operators [NAME ...] [--dtype float32] [--samples 3] [--seed 0] [--jobs N]

Outputs and gradients are compared, and with `--layouts` the outputs' strides and aliasing too. A difference in value
is called rounding if the result is as near as eager's to eager's in float64. Operators whose results are random or
uninitialised are left out, as are samples that eager rejects. `--inputs strided` lays the samples out backwards and
with gaps, `--inputs extreme` puts NaN, infinities and zeros in them, and `--dynamic` makes every size symbolic.
`--transform` runs each operator under `torch.func.vmap` or `torch.func.jvp`.

The run fails on any failure that operator_failures.json does not list for these options. `--update` rewrites the list.
"""

import argparse
import collections
import functools
import pathlib
import random
import sys
import warnings

import torch
from sweeps.comparison import Mismatch, compare_layouts, compare_values, require, sharing
from sweeps.expected import ExpectedFailures
from sweeps.isolation import outcomes
from torch.utils import _pytree as pytree

import firesteel

FAILURES = pathlib.Path(__file__).with_name("operator_failures.json")
TOLERANCE = {torch.float16: (4e-3, 2e-3), torch.bfloat16: (3e-2, 1e-2), torch.float64: (1e-7, 1e-9)}


@functools.cache
def database():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.formatted_name: info for info in op_db}


def _is_repeatable(info):
    code = getattr(info.get_op(), "__code__", None)
    seeds_itself = code is not None and "wrapper_set_seed" in code.co_names
    return not seeds_itself and not any(word in info.name for word in ("empty", "jiterator", "resize_"))


def _strided(tensor):
    if tensor.layout != torch.strided or tensor.dim() == 0:
        return tensor.clone()
    room = tensor.new_zeros(*tensor.shape[:0:-1], tensor.shape[0] + 2)
    return room.permute(*reversed(range(tensor.dim())))[1:-1].copy_(tensor)


def _extreme(tensor):
    tensor = tensor.clone()
    if tensor.is_floating_point() and tensor.is_contiguous() and tensor.layout == torch.strided:
        for start, number in enumerate((torch.inf, 0.0, -torch.inf, -0.0, torch.nan, 100.0, -100.0)):
            tensor.view(-1)[3 * start + 1 :: 29] = number
    return tensor


INPUTS = {"plain": torch.clone, "strided": _strided, "extreme": _extreme}


def _over_floats(operator, args, kwargs):
    """The operator as a function of its floating-point tensors, or if it has none of its first tensor, and those."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    places = [place for place in places if leaves[place].is_floating_point()] or places[:1]

    def function(*tensors):
        given = dict(zip(places, tensors))
        args, kwargs = structure.unflatten([given.get(place, leaf) for place, leaf in enumerate(leaves)])
        return [t for t in pytree.tree_leaves(operator(*args, **kwargs)) if isinstance(t, torch.Tensor)]

    return function, tuple(leaves[place] for place in places)


def _vmapped(operator, args, kwargs):
    function, tensors = _over_floats(operator, args, kwargs)
    return torch.func.vmap(function)(*[torch.stack([t, t * 0.75 if t.is_floating_point() else t]) for t in tensors])


def _with_tangents(operator, args, kwargs):
    function, tensors = _over_floats(operator, args, kwargs)
    return torch.func.jvp(function, tensors, tuple(t.detach().cos() for t in tensors))


TRANSFORMS = {None: lambda operator, args, kwargs: operator(*args, **kwargs), "vmap": _vmapped, "jvp": _with_tangents}


def _observe(function, sample, inputs, precise=False):
    """The tensors given, the values returned, and the gradients of the former by the latter."""

    def fresh(tensor):
        copy = tensor.detach().double() if precise and tensor.is_floating_point() else tensor.detach()
        return INPUTS[inputs](copy).requires_grad_(tensor.requires_grad)

    args, kwargs = pytree.tree_map_only(torch.Tensor, fresh, ((sample.input, *sample.args), sample.kwargs))
    given = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    results = pytree.tree_leaves(function(args, kwargs))
    roots = [t for t in results if isinstance(t, torch.Tensor) and t.requires_grad and t.layout == torch.strided]
    leaves = [t for t in given if t.requires_grad]
    upstream = [torch.linspace(-1, 2, t.numel(), device=t.device).view(t.shape).to(t.dtype) for t in roots]
    gradients = torch.autograd.grad(roots, leaves, upstream, materialize_grads=True) if roots and leaves else ()
    return given, results, list(gradients)


def _describe(sample):
    call = (sample.input, *sample.args), sample.kwargs
    return str(pytree.tree_map_only(torch.Tensor, lambda t: f"{t.dtype}{list(t.shape)}"[len("torch.") :], call))


def _is_rounding(got, want, exact):
    if not want.is_floating_point() or not torch.equal(got.isnan(), want.isnan()):
        return False
    if not torch.equal(got.isinf() * got.sign().nan_to_num(), want.isinf() * want.sign().nan_to_num()):
        return False
    ours, theirs = ((t.detach().double() - exact.detach())[want.isfinite()].abs() for t in (got, want))
    return ours.numel() > 0 and ours.max() <= 2 * theirs.max()


def _check_sample(info, sample, layouts, inputs, transform, options):
    """Whether eager accepts the sample. Raises if the compiled operator differs."""
    operator, apply = info.get_op(), TRANSFORMS[transform]

    def program(args, kwargs):
        return apply(operator, args, kwargs)

    state = torch.get_rng_state()
    try:
        want = _observe(program, sample, inputs)
    except Exception:
        return False
    if not torch.equal(state, torch.get_rng_state()):
        return False
    compiled = firesteel.compile(program, fullgraph=True, **options)
    got = _observe(compiled, sample, inputs)
    require(firesteel.stats(compiled).compilations, "uncompiled", "nothing was compiled")
    for part, label in ((1, "output"), (2, "gradient")):
        require(len(got[part]) == len(want[part]), "type", f"{len(got[part])} {label}s, not {len(want[part])}")
        for index, (mine, eager) in enumerate(zip(got[part], want[part])):
            where = f"{label} {index} of {_describe(sample)}"
            if not isinstance(eager, torch.Tensor):
                require(repr(mine) == repr(eager), "value", f"{where}: {mine!r}, not {eager!r}")
                continue
            if layouts and label == "output":
                compare_layouts(mine, eager, where)
            try:
                compare_values(mine, eager, where, *TOLERANCE.get(eager.dtype, (1e-4, 1e-5)))
            except Mismatch as mismatch:
                alike = (mine.dtype, mine.shape) == (eager.dtype, eager.shape)
                if alike and _is_rounding(mine, eager, _observe(program, sample, inputs, precise=True)[part][index]):
                    raise Mismatch(str(mismatch).replace("value", "rounding", 1)) from None
                raise
    if layouts:
        require(sharing(got[0] + got[1]) == sharing(want[0] + want[1]), "aliasing", _describe(sample))
    return True


def check(
    name, dtype=torch.float32, samples=3, seed=0, device="cpu", layouts=False, inputs="plain", transform=None, **options
):
    """Returns "passed", "skipped" or a failure, as "kind: detail". `options` go to `firesteel.compile`."""
    info = database()[name]
    if dtype not in info.supported_dtypes(device) or not _is_repeatable(info):
        return "skipped"
    if inputs == "extreme" and any(word in name for word in ("linalg", "svd", "pinverse", "pca", "grid_sample")):
        return "skipped"  # Eager itself may hang or crash.
    differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes(device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        every = list(info.sample_inputs(device, dtype, requires_grad=differentiable))
        chosen = random.Random(seed).sample(every, min(samples, len(every)))
        found = [_outcome(info, sample, layouts, inputs, transform, options) for sample in chosen]
    return min(found, key=_mildness, default="skipped")


def _outcome(*arguments):
    try:
        return "passed" if _check_sample(*arguments) else "skipped"
    except Mismatch as mismatch:
        return str(mismatch)
    except firesteel.GraphBreakError as error:
        return f"break: {' '.join(str(error).split())}"
    except Exception as error:
        return f"error: {type(error).__name__}: {' '.join(str(error).split())}"


def _mildness(outcome):
    """An operator's worst sample speaks for it, so that a listed failure on one hides no wrong value on another."""
    order, kind = ("strides", "rounding", "break", "passed", "skipped"), outcome.partition(":")[0]
    return order.index(kind) if kind in order else -1


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="run just these operators")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--samples", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="native")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--layouts", action="store_true")
    parser.add_argument("--inputs", choices=INPUTS, default="plain")
    parser.add_argument("--dynamic", action="store_const", const=True)
    parser.add_argument("--transform", choices=["vmap", "jvp"])
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--update", action="store_true", help="rewrite the list of expected failures to match")
    args = parser.parse_args(argv)
    if unknown := set(args.names) - database().keys():
        parser.error(f"no operator is named {', '.join(sorted(unknown))}")
    options = {
        name: getattr(args, name) for name in "samples seed backend device layouts inputs dynamic transform".split()
    }
    run = functools.partial(check, dtype=getattr(torch, args.dtype), **options)
    changed = [f"{name}={value}" for name, value in options.items() if value != parser.get_default(name)]
    expected = ExpectedFailures(FAILURES, " ".join([args.dtype, *changed]))
    listed, kinds = expected.entries(), {}
    for name, outcome in outcomes(run, args.names or database(), args.jobs):
        if outcome == "skipped":
            continue
        kinds[name] = None if outcome == "passed" else outcome.partition(":")[0]
        if kinds[name] and f"{name}: {kinds[name]}" not in listed:
            print(f"FAIL {name}: {outcome[:500]}", flush=True)
    failures = collections.Counter(filter(None, kinds.values()))
    print(f"{expected.run}: {len(kinds) - failures.total()} of {len(kinds)} operators pass; failures: {dict(failures)}")
    return 0 if expected.judge(kinds, args.update) and kinds else 1


if __name__ == "__main__":
    sys.exit(main())
