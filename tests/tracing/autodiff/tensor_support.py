"""Runs a scenario with and without the compiler, and compares all that eager lets one observe."""

import warnings

import torch
import torch.utils._pytree as pytree

import firesteel


def observe(value):
    """Adds to each tensor its metadata and which earlier tensors share its memory."""
    leaves, structure = pytree.tree_flatten(value)
    facts, memories = [], []
    for leaf in leaves:
        if type(leaf) in (torch.Tensor, torch.nn.Parameter):
            memory = leaf.untyped_storage().data_ptr() if leaf.numel() else object()
            memories.append(memory)
            strides = [step for step, size in zip(leaf.stride(), leaf.shape) if size > 1] if leaf.numel() else []
            facts.append((leaf.shape, leaf.dtype, strides, leaf.requires_grad, leaf.is_leaf, memories.index(memory)))
        else:
            facts.append(type(leaf) if isinstance(leaf, (torch.Tensor, float)) else leaf)
    numbers = [leaf.detach() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    return structure, facts, [n for n in numbers if type(n) in (torch.Tensor, float)]


def agree(scenario, backend="eager", compilations=None, **options):
    """`scenario(compile)` must see the same either way. Everything that it compiles must compile whole."""
    compiled = []

    def compile(function, **more):
        compiled.append(firesteel.compile(function, backend=backend, **{"fullgraph": True, **options, **more}))
        return compiled[-1]

    torch.manual_seed(0)
    want = observe(scenario(lambda function, **_: function))
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*firesteel.*")
        got = observe(scenario(compile))
    assert got[:2] == want[:2], f"{got[1]} in place of {want[1]}"
    torch.testing.assert_close(got[2], want[2], rtol=1e-4, atol=1e-5, equal_nan=True)
    counts = [firesteel.stats(function).compilations for function in compiled]
    assert counts and all(counts)
    if compilations is not None:
        assert sum(counts) <= compilations


def outcome(function, *args):
    """The result, or the name of the exception."""
    try:
        return function(*args)
    except (RuntimeError, IndexError, ValueError, AssertionError, ZeroDivisionError) as error:
        return type(error).__name__


def leaf(*size):
    return torch.randn(size, requires_grad=True)


def backward(*outputs, **options):
    """Backpropagates uneven gradients from those outputs that take one."""
    roots = [t for t in pytree.tree_leaves(outputs) if isinstance(t, torch.Tensor) and t.requires_grad]
    grads = [torch.linspace(-1, 2, t.numel()).view(t.shape).to(t.dtype) for t in roots]
    torch.autograd.backward(roots, grads, **options)
