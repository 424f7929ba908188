"""Puts together the call of each convolution routine from the generic parts."""

import math
from collections.abc import Sequence

from firesteel.core.code import EntryPoint
from firesteel.core.ir import KernelLayout, Routine
from firesteel.devices.cpu.gemm import fused, native
from firesteel.devices.cpu.gemm.convolution import (
    bands,
    depthwise,
    direct,
    gradients,
    planning,
    prepacking,
    weights,
    winograd,
)
from firesteel.devices.cpu.gemm.convolution.depthwise import Depthwise
from firesteel.devices.cpu.gemm.convolution.geometry import Axis, Convolution, Geometry, Start
from firesteel.devices.cpu.gemm.convolution.matching import FORWARD, GRADIENT, PREPACK
from firesteel.devices.cpu.gemm.convolution.planning import LayerShape
from firesteel.devices.cpu.gemm.convolution.tiles import tiles_for
from firesteel.devices.cpu.gemm.native import Argument, RoutineCall, Slots, TensorArgument, compiled
from firesteel.devices.cpu.gemm.tiling import Tiling
from firesteel.devices.cpu.values import round_up
from firesteel.loops.device import CHAIN, ChainStage


def _geometry(shape: LayerShape, image: KernelLayout, result: KernelLayout) -> Geometry:
    axes = []
    options = shape.window, shape.strides, shape.paddings, shape.dilations
    for axis in (Axis(*fields) for fields in zip(image.sizes[2:], result.sizes[2:], *options)):
        reach = (axis.taps - 1) * axis.dilation
        spread = axis._replace(stride=1, padding=reach - axis.padding, spread=axis.stride)
        axes.append(spread if shape.transposed else axis)
    images, pixels = image.sizes[0], [size for size in (image.sizes[0], *image.sizes[2:]) if isinstance(size, int)]
    is_pointwise = not shape.is_depthwise and all(axis == Axis(axis.size, axis.size) for axis in axes)
    if is_pointwise and len(pixels) > len(axes) and 0 not in pixels:
        images, axes = 1, [Axis(math.prod(pixels), math.prod(pixels))]  # One long line is the cheapest to list.
    axes = [Axis(), Axis(), *axes][-3:]
    return Geometry(images, shape.groups, shape.channels, shape.filters, *axes)


def _starts(routine: Routine) -> list[Start]:
    return [Start(TensorArgument(n), layout.offset) for n, layout in enumerate(routine.operands + routine.results)]


def _packer(shape: LayerShape, tiling: Tiling) -> EntryPoint:
    return compiled(weights.emit_pack, tiling.target, tiling, shape.transposed)


def _convolution(routine: Routine, tiling: Tiling) -> Convolution:
    image, weight, *bias, result = _starts(routine)
    geometry = _geometry(LayerShape(*routine.options), routine.operands[0], routine.results[0])
    return Convolution(
        geometry, image, weight, result, bias[0] if bias else Start(), fused.store_of(routine, tiling.target)
    )


def _direct(routine: Routine, tiling: Tiling) -> direct.Direct:
    shape = LayerShape(*routine.options)
    blocking = planning.direct_blocking(shape, tiling)
    return direct.Direct(
        _convolution(routine, tiling),
        tiles_for(tiling, shape.filters),
        pack=0 if shape.packed else _packer(shape, tiling),
        tap_pitch=weights.tap_pitch(tiling, shape.channels),
        merged=planning.merged_taps(shape),
        block=blocking.filters,
        groups=planning.groups_in_block(shape, tiling),
        chunk=blocking.chunk,
        in_order=int(shape.packed or not shape.transposed),
    )


def _bind_forward(routine: Routine, tiling: Tiling) -> RoutineCall:
    shape, target = LayerShape(*routine.options), tiling.target
    if shape.is_depthwise:
        function = compiled(depthwise.emit_depthwise, target, tiling, planning.strip_of(shape, tiling))
        return RoutineCall(function, native.flatten(Depthwise(_convolution(routine, tiling), int(shape.transposed))))
    record, function = _direct(routine, tiling), compiled(direct.emit_direct, target, tiling)
    if not planning.suits_winograd(shape, tiling):
        return RoutineCall(function, native.flatten(record))
    evaluate = 0 if planning.stores_evaluated(shape, tiling) else compiled(winograd.emit_evaluate, target, tiling)
    tiles, ragged = tiles_for(tiling, round_up(shape.filters, tiling.lanes)), planning.is_ragged(shape, tiling)
    faster = winograd.Winograd(record, function, tiles, evaluate, *planning.winograd_blocking(shape, tiling))
    return RoutineCall(compiled(winograd.emit_winograd, target, tiling, ragged), native.flatten(faster))


def _in_chain(arguments: Sequence[Argument], stage: ChainStage) -> list[Argument]:
    """A stage's arguments, with the chain's buffers in place of its own."""

    def moved(argument: Argument) -> Argument:
        if isinstance(argument, Slots):
            return Slots(tuple(map(moved, argument.arguments)))
        if not isinstance(argument, TensorArgument):
            return argument
        position = stage.buffers[argument.position]
        return 0 if position is None else TensorArgument(position)

    return list(map(moved, arguments))


def _band_store(stage: ChainStage | None) -> bands.BandStore:
    if stage is None or (store := stage.routine.store) is None:
        return bands.BandStore()
    mask = sum(1 << place for place, position in enumerate(stage.buffers[-len(store.buffers) :]) if position is None)
    return bands.BandStore(len(store.buffers) + len(store.scalars), mask)


def _neighbour(stage: ChainStage | None, tiling: Tiling) -> bands.Neighbour:
    if stage is None:
        return bands.Neighbour()
    shape, slots = LayerShape(*stage.routine.options), _in_chain(native.flatten(_direct(stage.routine, tiling)), stage)
    function = compiled(bands.emit_neighbour, tiling.target, tiling)
    return bands.Neighbour(function, Slots(tuple(slots)), shape.channels * shape.filters * shape.taps)


def _bind_chain(routine: Routine, tiling: Tiling) -> RoutineCall:
    place = [LayerShape(*stage.routine.options).is_depthwise for stage in routine.options].index(True)
    before, own, after = [None, *routine.options, None][place : place + 3]
    assert own is not None
    arguments = _in_chain(native.flatten(Depthwise(_convolution(own.routine, tiling), 0)), own)
    rest = _neighbour(before, tiling), _neighbour(after, tiling), _band_store(before), _band_store(own)
    strip = planning.strip_of(LayerShape(*own.routine.options), tiling)
    return RoutineCall(compiled(bands.emit_chain, tiling.target, tiling, strip), arguments + native.flatten(rest))


def _bind_prepack(routine: Routine, tiling: Tiling) -> RoutineCall:
    shape, (weight, packed) = LayerShape(*routine.options), _starts(routine)
    geometry = Geometry(1, shape.groups, shape.channels, shape.filters, Axis(), Axis(), Axis(taps=shape.taps))
    convolution, pitch = Convolution(geometry, Start(), weight, packed), weights.tap_pitch(tiling, shape.channels)
    record = prepacking.WeightPacking(convolution, _packer(shape, tiling), pitch)
    if planning.stores_evaluated(shape, tiling):
        evaluate = compiled(winograd.emit_evaluate, tiling.target, tiling)
        record = record._replace(evaluate=evaluate, block=planning.winograd_blocking(shape, tiling).filters)
    return RoutineCall(compiled(prepacking.emit_prepack, tiling.target, tiling), native.flatten(record))


def _bind_gradient(routine: Routine, tiling: Tiling) -> RoutineCall:
    shape, target, (image, grad, weight) = LayerShape(*routine.options), tiling.target, _starts(routine)
    convolution = Convolution(_geometry(shape, *routine.operands), image, weight, grad)
    common = convolution, compiled(weights.emit_unpack, target)
    if shape.is_depthwise:
        record = gradients.WeightGradient(*common, 1, shape.groups, gradients.DEPTHWISE_BLOCK, 1, 0)
        function = compiled(gradients.emit_depthwise, target, tiling, planning.strip_of(shape, tiling))
        return RoutineCall(function, native.flatten(record))
    sizes, tiles = (shape.groups, shape.filters), tiles_for(tiling, round_up(shape.filters, tiling.lanes), tiling.lanes)
    blocking = planning.gradient_blocking(shape, tiling)
    record = gradients.WeightGradient(*common, *sizes, *blocking, tiles, planning.merged_taps(shape))
    call = RoutineCall(compiled(gradients.emit_direct, target, tiling), native.flatten(record))
    if not planning.suits_winograd(shape, tiling):
        return call
    blocking, fallback = planning.winograd_gradient_blocking(shape, tiling), Slots(tuple(call.arguments))
    record = gradients.WeightGradient(*common, *sizes, *blocking, tiles, 1, call.routine, fallback)
    function = compiled(gradients.emit_winograd, target, tiling, planning.is_ragged(shape, tiling))
    return RoutineCall(function, native.flatten(record))


BINDERS = {FORWARD: _bind_forward, PREPACK: _bind_prepack, GRADIENT: _bind_gradient, CHAIN: _bind_chain}
