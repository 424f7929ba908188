"""`kernel[grid](...)`, for a kernel that the user wrote in Triton."""

from __future__ import annotations

import inspect
import types
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture import values
from firesteel.capture.breaks import Break, title
from firesteel.capture.natives.table import Args, Kwargs, python
from firesteel.capture.triton_kernels import TritonLaunch, operator_for, written_parameters
from firesteel.core.class_guards import module_of
from firesteel.core.guards import attempt
from firesteel.torch_private import transforms
from firesteel.tracing.recording.memory import has_value, is_uninitialised, value_of

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer


@python("triton.runtime.jit", "JITFunction.run")
@python("triton.runtime.interpreter", "InterpretedFunction.run")
@python("triton.runtime.autotuner", "Autotuner.run")
def _launch(tracer: Tracer, _: Any, args: Args, kwargs: Kwargs) -> Any:
    kernel, given = args[0], dict(kwargs)
    grid, function = given.pop("grid", None), kernel
    while type(function) is not types.FunctionType:
        function = function.fn
    if (
        given.pop("warmup", True)
        or transforms.are_active()
        or attempt(inspect.getsource, OSError, None, function) is None
    ):
        raise Break("native-call", "a Triton kernel is warmed up, has no source, or is launched under a transform")
    tracer.guards.pin(kernel)
    parameters = inspect.signature(function).parameters
    if len(args) - 1 > len(parameters) or given.keys() & {*[*parameters][: len(args) - 1]}:
        raise Break("operator-error", f"the Triton kernel {function.__name__} is given the wrong arguments")
    given = dict(zip(parameters, args[1:])) | given

    operands: dict[int, tuple[Any, list[str]]] = {}
    constants = []
    for name, value in given.items():
        is_fixed = name not in parameters or "constexpr" in str(parameters[name].annotation)
        if values.is_tensor(value) or (tracer.type_of(value) in (int, float) and not is_fixed):
            operands.setdefault(id(value), (tracer.tensors.fake(value), []))[1].append(name)
        else:
            constants.append((name, tracer.type_of(value), _constant(tracer, value)))
    fakes = [fake for fake, _ in operands.values()]
    configs = getattr(kernel, "configs", ())
    written = _written(kernel, function, [*operands.values()])
    choices = tuple(tuple(config.kwargs.items()) for config in configs) or ((),)
    defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
    grids = [n for choice in choices for n in _grid(tracer, grid, defaults | given | dict(choice))]
    kinds = tuple((_schema_type(fake), tuple(names)) for fake, names in operands.values())
    contents = tuple((place, not is_uninitialised(fakes[place])) for place in written)
    operator = operator_for(TritonLaunch(kernel, kinds, tuple(constants), contents, choices), function)

    def record(*operands: Any) -> None:
        """As in eager, autograd sees nothing of it, and no version counter moves."""
        operands = tuple(each.data if values.is_tensor(each) else each for each in operands)
        results = operator(*operands)
        for place, result in zip(written, [results] if len(written) == 1 else results):
            operands[place].copy_(result)

    tracer.tensors.call(record, (*fakes, tuple(grids)), {})
    return tracer.heap.make_opaque("what the launch of a Triton kernel returns")


def _schema_type(operand: object) -> str:
    return "Tensor" if values.is_tensor(operand) else "SymInt" if isinstance(operand, int | torch.SymInt) else "Scalar"


def _constant(tracer: Tracer, value: object) -> object:
    """A number or a string, or one of Triton's dtypes and kernels."""
    if values.is_constant(fixed := tracer.concrete(value)):
        return fixed
    is_tritons = module_of(type(value)).startswith("triton.") and "Descriptor" not in type(value).__name__
    if not is_tritons or not tracer.heap.is_old(value):
        raise Break("unsupported-argument", f"a Triton kernel is given a {title(tracer.type_of(value))}")
    return tracer.guards.pin(value).value


def _written(kernel: Any, function: Any, operands: list[tuple[Any, list[str]]]) -> list[int]:
    """The positions of the tensors that the kernel, or a hook of its autotuner, may write."""
    tensors = {place: operand for place, (operand, _) in enumerate(operands) if values.is_tensor(operand)}
    if not all(map(has_value, tensors.values())):
        raise Break("unsupported-tensor", "a Triton kernel is given a tensor subclass")
    has_hooks = any(config.pre_hook for config in getattr(kernel, "configs", ()))
    has_hooks |= any(getattr(kernel, f"user_defined_{word}_hook", False) for word in ("pre", "post"))
    names = written_parameters(function) | {*getattr(kernel, "reset_to_zero", ())}
    written = [place for place in tensors if has_hooks or not names.isdisjoint(operands[place][1])]
    for place in written:
        value = value_of(tensors[place])
        others = {value_of(tensor).storage for other, tensor in tensors.items() if other != place}
        if value.spec.may_overlap or not others.isdisjoint([value.storage, *dict(value.storage.peers)]):
            raise Break("unsupported-operator", "a Triton kernel may write memory that it also reaches in another way")
    if not written:
        raise Break("unsupported-operator", "a Triton kernel writes none of the tensors that it is given")
    return written


def _grid(tracer: Tracer, grid: Any, arguments: Kwargs) -> list[Any]:
    if type(grid) not in (tuple, list):
        grid = tracer.run_whole("the grid of a Triton kernel", grid, (tracer.heap.make(arguments),), {})
    sizes = [*tracer.heap.contents(grid)] if type(grid) in (tuple, list) else []
    if not 1 <= len(sizes) <= 3 or any(tracer.type_of(size) is not int for size in sizes):
        raise Break("operator-error", "the grid of a Triton kernel is not one, two or three ints")
    return [*sizes, 1, 1][:3]
