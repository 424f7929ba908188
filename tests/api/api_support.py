import copy

from torch import nn

import firesteel


def small_model(width=8):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.LayerNorm(width))


def with_reference(model, **options):
    """The compiled model, and an uncompiled copy of it."""
    return firesteel.compile(model, **{"fullgraph": True, **options}), copy.deepcopy(model)


def smooth(x):
    return (x.sin() * 2 + 1).tanh()


def assert_native(compiled):
    stats = firesteel.stats(compiled)
    assert stats.compilations and stats.kernels and not stats.graph_breaks
