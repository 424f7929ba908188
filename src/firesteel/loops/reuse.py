"""Last changes to a nest: it writes over operands that are dead, and shares its machine code with similar nests."""

from collections.abc import Callable

from firesteel.core.layout import is_dense
from firesteel.core.loop_body.indexing import Index, Variable
from firesteel.core.loop_body.program import EFFECTS, Address
from firesteel.core.loop_body.tensors import Buffer
from firesteel.core.size import product
from firesteel.loops.nests import Nest

_SMALLEST = 1 << 15  # bytes; below this nothing is gained, and kernels that would be equal might come to differ


def _fills(buffer: Buffer, index: Index) -> bool:
    """Whether a store at `index` writes the whole buffer, as the copy before a scatter does too."""
    if buffer.external or not index.is_affine() or not is_dense(buffer.sizes, buffer.strides):
        return False
    return product(atom.extent for atom in index.terms if isinstance(atom, Variable)) == product(buffer.sizes)


def rebase(nest: Nest) -> tuple[Nest, dict[Buffer, int]]:
    """Moves constant offsets from the code to the launch, so that work on each row of a tensor shares one kernel."""
    starts: dict[Buffer, int] = {}
    for step in nest.instructions:
        if isinstance(step.attr, Address):
            buffer, index = step.attr
            offset = max(index.offset, 0) if isinstance(index.offset, int) else 0
            starts[buffer] = min(starts.get(buffer, offset), offset)
    if not any(starts.values()):
        return nest, {}
    instructions = [
        step._replace(attr=Address(step.attr.buffer, step.attr.index - starts[step.attr.buffer]))
        if isinstance(step.attr, Address)
        else step
        for step in nest.instructions
    ]
    return nest._replace(instructions=instructions), starts


def overwrite_dead_operands(nest: Nest, is_dead: Callable[[Buffer], bool], homes: dict[Buffer, Buffer]) -> Nest | None:
    """Writes results over operands that nothing will read again, whose memory is in cache just then.

    `homes` gets the result in whose memory each such operand is to live. Returns None for a plain copy,
    which then has nothing left to do.
    """
    indices: dict[Buffer, set[Index]] = {}
    for instruction in nest.instructions:
        if instruction.op == "load":
            indices.setdefault(instruction.attr.buffer, set()).add(instruction.attr.index)
    free = [buffer for buffer, seen in indices.items() if len(seen) == 1 and is_dead(buffer)]
    moved: dict[Buffer, Buffer] = {}
    for instruction in nest.instructions:
        if instruction.op != "store":
            continue
        result, index = instruction.attr
        if _fills(result, index) and result.likely_bytes >= _SMALLEST and result not in indices:
            for operand in free:
                same_room = operand.dtype == result.dtype and product(operand.sizes) == product(result.sizes)
                if same_room and indices[operand] == {index}:
                    free.remove(operand)
                    moved[operand] = result
                    break
    homes.update(moved)
    instructions = [
        step._replace(attr=Address(moved[step.attr.buffer], step.attr.index))
        if step.op == "load" and step.attr.buffer in moved
        else step
        for step in nest.instructions
    ]
    effects = [step for step in instructions if step.op in EFFECTS]
    if all(step.op == "store" and instructions[step.args[0]] == step._replace(op="load", args=()) for step in effects):
        return None
    return nest._replace(instructions=instructions)
