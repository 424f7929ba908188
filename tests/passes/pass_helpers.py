"""Builds graphs in functional form for the passes, and checks what they make of them."""

import collections

import torch
from sweeps.comparison import compare_layouts, compare_values, sharing
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx

from firesteel.passes import partition, simplify
from firesteel.passes.verify import verify

aten = torch.ops.aten


def verify_each_change(name, rewriter):
    verify(rewriter.graph, after=name, sound=vars(rewriter).setdefault("sound", set()))


def trace(function, *inputs, symbolic=False):
    def flat(*args):
        results = function(*args)
        return tuple(results) if isinstance(results, (tuple, list)) else (results,)

    gm = make_fx(flat, tracing_mode="symbolic" if symbolic else "fake", _allow_non_fake_inputs=True)(*inputs)
    return gm


def operators(gm):
    """How often each ATen operator is called, by its bare name."""
    calls = (getattr(node.target, "overloadpacket", None) for node in gm.graph.nodes)
    return collections.Counter(call.__name__ for call in calls if call is not None)


def assert_same(got, want, inputs=(), tolerance=1e-5):
    assert len(got) == len(want)
    for index, (mine, eager) in enumerate(zip(got, want)):
        if isinstance(eager, torch.Tensor):
            compare_layouts(mine, eager, f"output {index}")
            compare_values(mine, eager, f"output {index}", tolerance, tolerance)
        else:
            assert mine == eager
    assert sharing([*inputs, *got]) == sharing([*inputs, *want])


def optimised(function, *inputs, symbolic=False, also=(), tolerance=1e-5):
    """The optimised graph, once it has agreed with the traced one on `inputs` and on each set of inputs in `also`."""
    gm = trace(function, *inputs, symbolic=symbolic)
    before = str(gm.graph)
    result = simplify(gm, verify_each_change)
    assert str(gm.graph) == before
    for arguments in (inputs, *also):
        assert_same(result(*arguments), gm(*arguments), arguments, tolerance)
    return result


def joint(function, *inputs, symbolic=False, used=None):
    """The joint graph of a function and its gradients, for the outputs numbered in `used`; and its output count."""
    with torch.no_grad():
        examples = function(*[t.clone() for t in inputs])
    used = range(len(examples)) if used is None else used
    forward = []

    def both(*args):
        leaves = [t.requires_grad_() for t in args[: len(inputs)] if t.is_floating_point()]
        results = function(*args[: len(inputs)])
        forward.extend(get_proxy_mode().tracer.graph.nodes)
        gradients = torch.autograd.grad([results[i] for i in used], leaves, args[len(inputs) :], allow_unused=True)
        return *results, *gradients

    gm = trace(both, *inputs, *[examples[i] for i in used], symbolic=symbolic)
    for node in set(gm.graph.nodes) - set(forward):
        node.meta["backward"] = True
    return gm, len(examples)


def split(gm, inputs, outputs, **options):
    parts = partition(gm, inputs=inputs, outputs=outputs, observer=verify_each_change, **options)
    verify(parts.forward.graph, after="partition")
    verify(parts.backward.graph, after="partition")
    return parts


def partitioned(function, *inputs, symbolic=False, also=(), prepare=None, **options):
    """The partition and the tensors that it saves, once its results and gradients have agreed with eager's.

    Between forward and backward, everything that eager would let the caller overwrite is overwritten.
    """
    gm, outputs = joint(function, *inputs, symbolic=symbolic)
    if prepare:
        prepare(gm)
    parts = split(gm, len(inputs), outputs, **options)
    for arguments in (*also, inputs):
        leaves = [t.clone().requires_grad_(t.is_floating_point()) for t in arguments]
        kept = []
        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(lambda t, kept=kept: kept.append(t) or t, lambda t: t):
            want = function(*leaves)
        tangents = [torch.randn_like(t) for t in want]
        wanted = torch.autograd.grad(want, [t for t in leaves if t.requires_grad], tangents, allow_unused=True)
        copies = [t.clone() for t in arguments]
        torch.manual_seed(0)
        results = parts.forward(*copies)
        assert_same(results[:outputs], want)
        protected = {t.untyped_storage().data_ptr() for t in kept}
        for mine, eager in zip([*copies, *results[:outputs]], [*leaves, *want]):
            if eager.untyped_storage().data_ptr() not in protected and not prepare:
                mine.fill_(7)
        saved = results[outputs:]
        got = parts.backward(*saved, *tangents)
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5)
        memory = {t.untyped_storage().data_ptr() for t in saved[: parts.saved.tensors]}
        assert not any(t.untyped_storage().data_ptr() in memory for t in got if t is not None)
    return parts, saved[: parts.saved.tensors]
