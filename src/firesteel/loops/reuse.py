"""Lets a kernel write a result over an operand that nothing will read again, whose memory is in cache just then."""

from collections.abc import Callable

from firesteel.loops.indexing import Index, Variable
from firesteel.loops.nests import Nest
from firesteel.loops.program import EFFECTS, Place
from firesteel.loops.sizes import is_dense, product
from firesteel.loops.tensors import Buffer

_SMALLEST = 1 << 15  # bytes; below this nothing is gained, and kernels that would be equal might come to differ


def _fills(buffer: Buffer, index: Index) -> bool:
    """Whether a store at `index` writes the whole buffer, as the copy before a scatter does too."""
    if buffer.external or not index.is_affine() or not is_dense(buffer.sizes, buffer.strides):
        return False
    return product(atom.extent for atom in index.terms if isinstance(atom, Variable)) == product(buffer.sizes)


def overwrite_dead_operands(nest: Nest, is_dead: Callable[[Buffer], bool], homes: dict[Buffer, Buffer]) -> Nest | None:
    """Notes in `homes` each operand that is to live in a result's memory, and loads it from there.

    A plain copy then has nothing left to do, and the answer is None.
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
        step._replace(attr=Place(moved[step.attr.buffer], step.attr.index))
        if step.op == "load" and step.attr.buffer in moved
        else step
        for step in nest.instructions
    ]
    effects = [step for step in instructions if step.op in EFFECTS]
    if all(step.op == "store" and instructions[step.args[0]] == step._replace(op="load", args=()) for step in effects):
        return None
    return nest._replace(instructions=instructions)
