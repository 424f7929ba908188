"""Matches the GEMM operators, and puts together the call for each from the generic parts."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from firesteel.core.code import EntryPoint, RunLoader
from firesteel.core.ir import Kernel, KernelLayout, KernelSize, Routine, Scalar
from firesteel.core.nodes import is_frozen, node_argument
from firesteel.devices.cpu.gemm import (
    blocked,
    choice,
    epilogues,
    fused,
    microkernels,
    native,
    packing,
    prepacking,
    skinny,
)
from firesteel.devices.cpu.gemm.blocked import Factor, Gemm
from firesteel.devices.cpu.gemm.epilogues import Epilogue, Output, Term
from firesteel.devices.cpu.gemm.native import RoutineCall, TensorArgument, compiled
from firesteel.devices.cpu.gemm.nodes import arguments_of, is_at_most, is_one, is_plain, same_sizes, unit_dimension
from firesteel.devices.cpu.gemm.packing import Matrix, Packing, Strided
from firesteel.devices.cpu.gemm.tiling import Tiling, tiling_for
from firesteel.devices.cpu.targets import Target
from firesteel.loops.device import Match, Operand

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
FLOATS = (torch.float32, torch.bfloat16, torch.float16)

FEW_ROWS = 16
"""Up to this many rows, a GEMM takes as long as reading its right operand does."""

SWAPPED_ROWS = 64
"""Up to this many rows, a GEMM with a linear layer's weight is transposed so that the weight needs no packing."""


Sizes = tuple[KernelSize, KernelSize, KernelSize, KernelSize]
"""Batch, rows, columns and depth."""


class GemmOptions(NamedTuple):
    """The operands are left, right, and then those that `extras` names."""

    left_along_depth: bool
    right_along_depth: bool
    extras: tuple[str, ...] = ()
    alpha: float = 1.0
    beta: float = 1.0
    scale_block: int = 0  # if not 0, the third and fourth operands are scales for blocks of that depth
    packed_depth: int = 0  # if not 0, the right operand comes in panels of that depth


class Side(NamedTuple):
    """An operand of a GEMM, seen as lines by depth."""

    matrix: Matrix
    dtype: torch.dtype
    along_depth: bool
    scale_block: int = 0
    load: Kernel | None = None


def _match(left: fx.Node, right: fx.Node, extras: dict[str, Operand], alpha: float = 1.0, beta: float = 1.0) -> Match:
    rank = left.meta["val"].dim()
    left_unit, right_unit = unit_dimension(left, rank - 1, rank - 2), unit_dimension(right, rank - 2, rank - 1)
    # A load costs least in an operand that is packed anyway.
    rows, dtype = left.meta["val"].shape[-2], left.meta["val"].dtype
    packs_left = (dtype != torch.float32 or left_unit != rank - 1) and not is_at_most(rows, FEW_ROWS)
    operands = (
        Operand(left, unit=left_unit, load=packs_left),
        Operand(right, unit=right_unit, load=True),
        *extras.values(),
    )
    options = GemmOptions(left_unit == rank - 1, right_unit == rank - 2, tuple(extras), alpha, beta)
    return Match("matmul", operands, tuple(options), orders=(tuple(range(rank)),), store=True)


def _broadcast(node: fx.Node) -> Operand:
    value = node.meta["val"]
    return Operand(node, unit=value.dim() - 1 if value.dim() and not is_one(value.shape[-1]) else None)


def match_plain(node: fx.Node) -> Match | None:
    """`mm`, `bmm`, `addmm` and `baddbmm`."""
    *added, left, right = tensors = [node_argument(node, position) for position in range(len(node.args))]
    alpha, beta = node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
    dtypes = {tensor.meta["val"].dtype for tensor in (node, *tensors)}
    if len(dtypes) > 1 or dtypes.isdisjoint(FLOATS) or not all(map(is_plain, tensors)):
        return None
    if not (isinstance(alpha, int | float) and isinstance(beta, int | float)) or alpha == 0:
        return None
    extras = {"bias": _broadcast(added[0])} if added and beta != 0 else {}
    return _match(left, right, extras, alpha=float(alpha), beta=float(beta))


def prepacked(match: Match, target: Target) -> Match:
    """A match of `match_plain` with a frozen float32 weight packed once, if that pays."""
    (left, right, *extras), options = match.operands, GemmOptions._make(match.options)
    weight = right.node.meta["val"]
    if not is_frozen(right.node) or is_frozen(left.node) or weight.dtype != torch.float32 or weight.dim() != 2:
        return match
    depth, columns = weight.shape
    if is_at_most(left.node.meta["val"].shape[0], FEW_ROWS) or columns < target.lanes or depth == 0:
        return match
    right = right._replace(load=False, prepack=prepacking.prepack(tiling_for(target), depth, columns, options[1]))
    options = options._replace(packed_depth=depth)
    return dataclasses.replace(match, operands=(left, right, *extras), options=tuple(options))


def match_scaled(node: fx.Node) -> Match | None:
    """`_scaled_mm` with one scale for each operand, or for each of their rows and columns."""
    left, right, left_scale, right_scale, bias, result_scale, *_ = arguments_of(node)
    if result_scale is not None or node.meta["val"].dtype not in FLOATS:
        return None
    if any(operand.meta["val"].dtype not in FLOAT8 for operand in (left, right)):
        return None
    scales = [scale.meta["val"] for scale in (left_scale, right_scale)]
    tensorwise = all(is_one(size) for scale in scales for size in scale.shape)
    rowwise = scales[0].dim() == scales[1].dim() == 2 and is_one(scales[0].shape[1]) and is_one(scales[1].shape[0])
    if any(scale.dtype != torch.float32 for scale in scales) or not (tensorwise or rowwise):
        return None
    extras = {"row_scales": _broadcast(left_scale), "column_scales": _broadcast(right_scale)}
    if bias is not None:
        if bias.meta["val"].dtype not in FLOATS or bias.meta["val"].dim() != 1:
            return None
        extras["bias"] = _broadcast(bias)
    return _match(left, right, extras)


def match_block_scaled(node: fx.Node) -> Match | None:
    """`firesteel.block_scaled_mm`. The scales are multiplied in as the operands are packed."""
    left, right, left_scales, right_scales, block, _ = arguments_of(node)
    dtypes = [tensor.meta["val"].dtype for tensor in (left, right, left_scales, right_scales, node)]
    if not all(dtype in allowed for dtype, allowed in zip(dtypes, (FLOAT8, FLOAT8, FLOATS[:1], FLOATS[:1], FLOATS))):
        return None
    if not isinstance(block, int) or block <= 0 or block % 32:
        return None
    # The operator also takes one scale for a block of columns, which the packers do not.
    if not same_sizes(right_scales.meta["val"].shape[1], right.meta["val"].shape[1]):
        return None
    plain = _match(left, right, {})
    options = GemmOptions._make(plain.options)._replace(scale_block=block)
    scales = (
        Operand(left_scales, unit=None if options.left_along_depth else 0),
        Operand(right_scales, unit=None if options.right_along_depth else 1),
    )
    factors = tuple(operand._replace(load=False) for operand in plain.operands)
    return dataclasses.replace(plain, operands=factors + scales, options=tuple(options))


def dtype_of(layout: KernelLayout) -> torch.dtype:
    return getattr(torch, layout.dtype)


def broadcast_strides(layout: KernelLayout) -> list[KernelSize]:
    return [0 if size == 1 else stride for size, stride in zip(layout.sizes, layout.strides)]


def strided(position: int, layout: KernelLayout) -> Strided:
    """A tensor broadcast to three dimensions."""
    return Strided(TensorArgument(position), layout.offset, *[0, 0, 0, *broadcast_strides(layout)][-3:])


def _side(routine: Routine, right: bool) -> Side:
    options = GemmOptions(*routine.options)
    along_depth = options.right_along_depth if right else options.left_along_depth

    def view(position: int) -> Strided:
        tensor = strided(position, routine.operands[position])
        return tensor._replace(line_stride=tensor.depth_stride, depth_stride=tensor.line_stride) if right else tensor

    values = view(int(right))._replace(**{"depth_stride" if along_depth else "line_stride": 1})
    load, arguments = fused.load_of(routine, int(right))
    matrix = Matrix(values, view(2 + right) if options.scale_block else Strided(), arguments)
    return Side(matrix, dtype_of(routine.operands[right]), along_depth, options.scale_block, load)


def tiling_of(routine: Routine, target: Target, load: RunLoader) -> Tiling:
    """Pairs need packed values that are exact in bfloat16. The scales of blocks of 32 are powers of two."""
    exact = all(
        dtype_of(layout) in (torch.bfloat16, torch.int8, torch.uint8, *FLOAT8) for layout in routine.operands[:2]
    )
    exact &= GemmOptions(*routine.options).scale_block in (0, 32)
    return tiling_for(target, exact and choice.pairs_pay(target, load))


def packer(tiling: Tiling, *options: Any) -> EntryPoint:
    return compiled(packing.emit_pack, tiling.target, tiling, Packing(*options))


def block_function(tiling: Tiling) -> EntryPoint:
    return compiled(microkernels.emit_block, tiling.target, tiling)


def factor(side: Side, tiling: Tiling, right: bool, packed: bool = True) -> Factor:
    if side.load:
        options = Packing(side.dtype, right, side.along_depth, load=side.load)
        return Factor(side.matrix, native.compiled_for_use(packing.emit_pack, tiling.target, tiling, options), 0)
    pack = packer(tiling, side.dtype, right, side.along_depth, side.scale_block) if packed else 0
    return Factor(side.matrix, pack, side.dtype.itemsize)


def blocked_gemm(
    tiling: Tiling, sizes: Sizes, left: Side, right: Factor, output: Output, store: Epilogue, swapped: bool = False
) -> Gemm:
    """If `swapped`, `output` takes the transpose of the result."""
    target, in_place = tiling.target, store.dtype == torch.float32 and not swapped
    no_epilogue = in_place and store._replace(bias=None) == Epilogue(store.dtype)
    no_epilogue &= store.bias in (None, Term(torch.float32, True))
    packed_dtype = torch.bfloat16 if tiling.pairs else torch.float32
    as_it_lies = left.along_depth and not left.scale_block and not left.load and left.dtype == packed_dtype
    return Gemm(
        *sizes,
        left=factor(left, tiling, False, packed=tiling.pairs or not as_it_lies),
        right=right,
        output=output,
        block=block_function(tiling),
        epilogue=0 if no_epilogue else compiled(epilogues.emit_epilogue, target, store),
        transpose=packer(tiling_for(target), torch.float32, False, False) if swapped else 0,
        left_is_packed=int(as_it_lies),
        sums_in_place=int(in_place),
        block_depth=tiling.depth,
        block_elements=tiling.block_elements,
    )


def gemm_call(tiling: Tiling, sizes: Sizes, left: Side, right: Side, output: Output, store: Epilogue) -> RoutineCall:
    """The best kernel for the number of rows, chosen when the call runs if that is not known before."""
    target, (batch, rows, columns, depth) = tiling.target, sizes

    def few_rows() -> RoutineCall:
        shape = skinny.Shape(left.dtype, right.dtype, skinny.tile_rows(rows), right.along_depth, right.load)
        function = compiled(epilogues.emit_epilogue, target, store)
        record = skinny.Skinny(batch, rows, columns, depth, left.matrix.values, right.matrix, output, function)
        compile = native.compiled_for_use if right.load else compiled
        return RoutineCall(compile(skinny.emit_skinny, target, shape), native.flatten(record))

    def in_blocks(sizes: Sizes, first: Side, second: Side, swapped: bool) -> RoutineCall:
        gemm = blocked_gemm(tiling, sizes, first, factor(second, tiling, True), output, store, swapped)
        return RoutineCall(compiled(blocked.emit_gemm, target, tiling), native.flatten(gemm))

    general = functools.partial(in_blocks, sizes, left, right, False)
    swapped = functools.partial(in_blocks, (batch, columns, rows, depth), right, left, True)
    variants: list[tuple[int, Callable[[], RoutineCall]]] = []
    if (left.matrix.values.depth_stride == 1 or not right.along_depth) and not (left.scale_block or left.load):
        variants.append((skinny.most_rows(right.along_depth), few_rows))
    if right.along_depth and (isinstance(columns, Scalar) or columns > SWAPPED_ROWS):
        variants.append((SWAPPED_ROWS, swapped))
    if not isinstance(rows, Scalar):
        return next((variant for limit, variant in variants if rows <= limit), general)()
    call = general()
    for limit, variant in reversed(variants):
        call = native.either(rows, limit, variant(), call, target)
    return call


def bind(routine: Routine, tiling: Tiling) -> RoutineCall:
    options, (left, _, *extras), (result,) = GemmOptions(*routine.options), routine.operands, routine.results
    batch, rows, columns = (1, *result.sizes)[-3:]
    sizes = batch, rows, columns, left.sizes[-1]
    tensors = {name: strided(2 + index, layout) for index, (name, layout) in enumerate(zip(options.extras, extras))}
    terms = {name: Term(dtype_of(layout), tensors[name].depth_stride != 0) for name, layout in zip(tensors, extras)}
    output = Output(
        strided(len(routine.operands), result), **tensors, store=fused.store_of(routine, tiling.target, rows)
    )
    store = Epilogue(dtype_of(result), **terms, alpha=options.alpha, beta=options.beta)
    if options.packed_depth:
        panels = prepacking.factor(tiling, 1, routine.operands[1], options.packed_depth)
        gemm = blocked_gemm(tiling, sizes, _side(routine, False), panels, output, store)
        return RoutineCall(compiled(blocked.emit_gemm, tiling.target, tiling), native.flatten(gemm))
    sides = [_side(routine, False), _side(routine, True)]
    if columns == 1 and not tensors:
        # A matrix times a vector is, transposed, a GEMM with one row.
        sizes, output = (batch, 1, rows, left.sizes[-1]), Output(output.result._replace(depth_stride=1))
        sides.reverse()
    return gemm_call(tiling, sizes, sides[0], sides[1], output, store)
