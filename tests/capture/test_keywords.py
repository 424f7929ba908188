"""Every handler binds keywords as the function that it stands for does."""

import collections
import inspect
import itertools
import logging
import re
import types

import pytest
import torch
import torch.nn.functional as F
from capture.capture_support import compare

import firesteel
from firesteel.core import signatures
from firesteel.interpreter.registry import TWINS
from firesteel.tracing.recording import natives

X, AT, LABELS = torch.arange(12.0).view(3, 4), torch.tensor(1), torch.tensor([0, 2])
NORM = dict(weight=None, bias=None, running_mean=None, running_var=None, training=True, momentum=0.1, eps=1e-5)
ONE_LAYER = dict(has_biases=False, num_layers=1, dropout=0.0, train=False, bidirectional=False, batch_first=False)
STEPS, STATE = X[:, None] / 12, torch.zeros(1, 1, 4)

# A function, its positional arguments, and its keywords.
CALLS = [
    (torch.narrow, (), dict(input=X, dim=1, start=1, length=2)),
    (torch.roll, (), dict(dims=1, shifts=2, input=X)),
    (torch.narrow, (), dict(x=X, axis=1, start=AT, length=2)),
    (torch.Tensor.narrow, (X,), dict(axis=1, start=AT, length=2)),
    (torch.tensor_split, (), dict(input=X, sections=2, dim=1)),
    (torch.tensor_split, (), dict(a=X, indices=[1, 2], axis=1)),
    (torch.tensor_split, (), dict(input=X, tensor_indices_or_sections=LABELS, axis=1)),
    (torch.tensor_split, (X, LABELS), dict(axis=1)),
    (torch.equal, (), dict(input=X, other=X + 1)),
    (torch.equal, (), dict(x1=X, x2=X + 0)),
    (torch.allclose, (), dict(input=X, other=X + 1, atol=2.0)),
    (torch.numel, (), dict(input=X)),
    (F.one_hot, (), dict(input=LABELS, num_classes=4)),
    (torch.arange, (), dict(start=AT, end=7, step=2)),
    (torch.arange, (), dict(end=AT, dtype=torch.float64)),
    (torch.batch_norm, (), dict(input=X, **NORM, cudnn_enabled=False)),
    (torch.dropout, (), dict(input=X, p=1.0, train=True)),
    (F.scaled_dot_product_attention, (), dict(query=STEPS, key=STEPS, value=STEPS, dropout_p=0.0, scale=2.0)),
    (torch.rnn_tanh, (), dict(input=STEPS, hx=STATE, params=[torch.eye(4)] * 2, **ONE_LAYER)),
    (torch.rnn_relu, (), dict(input=STEPS, hx=STATE, params=[torch.eye(4)] * 2, **ONE_LAYER)),
    (torch.gru, (), dict(input=STEPS, hx=STATE, params=[torch.eye(12, 4)] * 2, **ONE_LAYER)),
    (torch.lstm, (), dict(input=STEPS, hx=[STATE, STATE], params=[torch.eye(16, 4)] * 2, **ONE_LAYER)),
    (torch.istft, (), dict(input=torch.ones(3, 4, dtype=torch.complex64), n_fft=4, window=torch.ones(4), length=3)),
    (torch.tensor, (), dict(data=[AT, AT], dtype=torch.float64)),
    (torch.as_tensor, (), dict(data=[AT, AT], dtype=torch.float64)),
    (torch.asarray, (), dict(obj=[1, 2], dtype=torch.float64)),
    (torch.Tensor.new_tensor, (X,), dict(data=[AT, AT], dtype=torch.float64)),
    (torch.Tensor.as_subclass, (X,), dict(cls=torch.Tensor)),
    (torch.sum, (), dict(x=X, axis=1, keepdims=True)),
    (torch.sym_max, (), dict(a=1, b=2)),
    (round, (), dict(number=2.567, ndigits=1)),
    (logging.getLevelName, (), dict(level=10)),
    (re.Pattern.sub, (re.compile("a"),), dict(repl=lambda found: "b", string="aaa", count=2)),
    (lambda **kwargs: dict(types.MappingProxyType(**kwargs)), (), dict(mapping={1: 2})),
]


def orders(kwargs):
    return [kwargs, dict(reversed(kwargs.items()))]


@pytest.mark.parametrize("function, args, kwargs", CALLS, ids=[call[0].__name__ for call in CALLS])
def test_keywords_in_either_order(function, args, kwargs):
    def scenario(compile):
        return [compile(lambda given: (X + 1, function(*args, **given)))(given) for given in orders(kwargs)]

    compare(scenario)


def test_the_calls_above_cover_each_handler_of_a_torch_function_that_takes_keywords():
    refused = {name for name, handler in natives._HANDLERS.items() if handler is natives._needs_real_tensor}
    public = {name for name in natives._HANDLERS if name.isidentifier() and name[0] != "_"} - refused
    without_parameters = {"storage_offset", "tolist", "nelement"}
    needs_data = {"is_nonzero"}
    assert public - without_parameters - needs_data <= {call[0].__name__ for call in CALLS}
    assert all(signatures.torch_signatures(name) for name in public - without_parameters)


@pytest.mark.parametrize("kwargs", orders(dict(key=2, last=False)))
def test_a_method_of_an_outside_container(kwargs):
    def scenario(compile):
        recent = collections.OrderedDict({0: "a", 1: "b", 2: "c"})
        return compile(lambda x: (recent.move_to_end(**kwargs), recent.popitem(last=False), x + 1))(X), list(recent)

    compare(scenario)


def test_control_flow():
    loop = dict(cond_fn=lambda i, x: i < 3, body_fn=lambda i, x: (i + 1, x * 2), carried_inputs=(AT, X))
    branch = dict(pred=AT > 0, true_fn=torch.sin, false_fn=torch.cos, operands=(X,))
    for function, kwargs, want in ((torch.while_loop, loop, (AT + 2, X * 4)), (torch.cond, branch, X.sin())):
        for items in list(itertools.permutations(kwargs.items()))[::5]:
            f = firesteel.compile(lambda call, given: call(**given), fullgraph=True, backend="eager")
            torch.testing.assert_close(f(function, dict(items)), want)


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.narrow(X, 1, 1, 2, axis=0),
        lambda: torch.narrow(tensor=X, dim=1, start=1, length=2),
        lambda: F.one_hot(tensor=LABELS),
        lambda: torch.equal(X, b=X),
        lambda: torch.while_loop(first=1, second=2, third=3),
        lambda: collections.OrderedDict(a=1).move_to_end(name="a"),
        lambda: id(obj=X),
    ],
)
def test_keywords_that_the_function_refuses_are_refused(call):
    for run in (call, firesteel.compile(call, backend="eager")):
        with pytest.raises(TypeError):
            run()


def test_twins_take_the_keywords_of_their_builtins():
    def keywords(parameters):
        return [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]

    declared = [(target, twin, signatures.signature_of(target)) for target, twin, _ in TWINS.values()]
    declared = [entry for entry in declared if entry[2] is not None]
    assert len(declared) > 30
    different = {
        str(target): keywords(real.parameters.values())
        for target, twin, real in declared
        if keywords(real.parameters.values()) != keywords(inspect.signature(twin).parameters.values())
    }
    assert not different


def test_no_handler_of_a_torch_function_has_keywords_of_its_own():
    for handler in natives._HANDLERS.values():
        assert all(
            each.kind is not each.POSITIONAL_OR_KEYWORD for each in inspect.signature(handler).parameters.values()
        )


def test_is_nonzero_by_keyword():
    compare(lambda compile: compile(lambda x: x + torch.is_nonzero(input=torch.ones(1)))(X))
