"""Splits a long reduction into a kernel that leaves partial results, and one that combines them."""

from collections.abc import Callable
from typing import NamedTuple

from firesteel.core import ir


class Split(NamedTuple):
    """Both kernels take a buffer for each of `partials` after the others, and more scalars after the others.

    Those are the number of shares, then for each outer loop the product of the extents from that one on. The last
    outer loop of `first` counts the shares, and each of its iterations must run only its own share of the row.
    """

    first: ir.Kernel
    second: ir.Kernel | None
    partials: tuple[str, ...]


def split(kernel: ir.Kernel) -> Split:
    place = next(place for place, block in enumerate(kernel.blocks) if block.inner)
    before, row, after = kernel.blocks[:place], kernel.blocks[place], kernel.blocks[place + 1 :]
    start = sum(len(block.body) for block in before)
    reductions = {start + offset: step for offset, step in enumerate(row.body) if step.op == "reduce"}
    partials = tuple(step.dtype for step in reductions.values())
    shares, rank = ir.Scalar(len(kernel.scalars)), len(kernel.outer)
    buffers, scalars = kernel.buffers + partials, kernel.scalars + ("int64",) * (1 + rank)
    spans: list[ir.KernelSize] = [*(ir.Scalar(shares.position + 1 + loop) for loop in range(rank)), 1]
    strides = (*spans[1:], spans[0])

    def partial(which: int, padding: int) -> ir.Access:
        return ir.Access(len(kernel.buffers) + which, ir.Affine(strides + (0,) * padding))

    stores = tuple(
        ir.Instruction("store", step.dtype, (number,), partial(which, len(kernel.inner)))
        for which, (number, step) in enumerate(reductions.items())
    )
    spread = [_reindexed(block, lambda old: (*old[:rank], 0, *old[rank:])) for block in (*before, row)]
    first = ir.Kernel((*kernel.outer, shares), kernel.inner, buffers, scalars, (*spread, ir.Block(False, stores)))
    if not after:
        return Split(first, None, partials)

    numbers = {number: number for number in range(start)}
    body: list[ir.Instruction] = []
    for which, (number, step) in enumerate(reductions.items()):
        body.append(ir.Instruction("load", step.dtype, (), partial(which, 0)))
        numbers[number] = start + len(body)
        body.append(step._replace(args=(numbers[number] - 1,)))
    end = start + len(row.body)
    numbers.update({number: number - len(row.body) + len(body) for number in range(end, len(kernel.instructions))})
    outside = [_reindexed(_renumbered(block, numbers), lambda old: (*old[:rank], 0)) for block in before + after]
    blocks = (*outside[:place], ir.Block(True, tuple(body)), *outside[place:])
    return Split(first, ir.Kernel(kernel.outer, (shares,), buffers, scalars, blocks), partials)


def _reindexed(block: ir.Block, change: Callable[[tuple[ir.KernelSize, ...]], tuple[ir.KernelSize, ...]]) -> ir.Block:
    def moved(attr: object) -> object:
        if isinstance(attr, ir.Access):
            return attr._replace(index=moved(attr.index))  # type: ignore[arg-type]
        return attr._replace(strides=change(attr.strides)) if isinstance(attr, ir.Affine) else attr

    return block._replace(body=tuple(step._replace(attr=moved(step.attr)) for step in block.body))


def _renumbered(block: ir.Block, numbers: dict[int, int]) -> ir.Block:
    def moved(step: ir.Instruction) -> ir.Instruction:
        attr = step.attr
        if isinstance(attr, ir.Access):
            shift, mask = (None if old is None else numbers[old] for old in (attr.shift, attr.mask))
            attr = attr._replace(shift=shift, mask=mask)
        return step._replace(args=tuple(numbers[arg] for arg in step.args), attr=attr)

    return block._replace(body=tuple(map(moved, block.body)))
