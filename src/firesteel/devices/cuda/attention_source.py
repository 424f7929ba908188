"""Writes the Triton kernels of `flex_attention`, for given values of a routine's scalars.

A program owns one block of rows in one head, and walks the blocks of columns that the mask does not hide. The rows are
queries, except in the kernel for the gradients of keys and values, where they are keys. No tile of scores leaves the
program: the forward keeps a running softmax, and a backward computes the weights again from the log-sum-exp.
"""

import math
import textwrap
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from firesteel.core import ir
from firesteel.core.code import GpuTarget, TritonSource
from firesteel.core.flex_attention import KEY_TILE, QUERY_TILE, Formula
from firesteel.devices.cuda import attention
from firesteel.devices.cuda.operations import constant, signature_type, type_text
from firesteel.devices.cuda.ranges import affine_range, fits_int32
from firesteel.devices.cuda.score_functions import ScoreWriter
from firesteel.devices.cuda.source import jit_function
from firesteel.devices.cuda.tiling import round_up, tile_count, value_of
from firesteel.loops.formulas import GRADIENT, SCORES, SLOPES, formula_kernel

_SMALLEST_DOT = 16
_FLAGS_AT_ONCE = 128
_CLEARED_AT_ONCE = 1024
_HIDDEN = constant(-math.inf, "float32")
_COMBINERS = {"add": "a + b", "larger": "tl.maximum(a, b)", "smaller": "tl.minimum(a, b)"}


class _Side(NamedTuple):
    """Queries or keys: how many there are and how many a block has, and their dimension and tile in `visible`."""

    size: ir.KernelSize
    block: int
    dim: int
    tile: int

    @property
    def size_text(self) -> str:
        return ir.size_text(self.size)

    def pieces(self, length: int) -> str:
        return f"(({self.size_text} + {length - 1}) // {length})"


class AttentionWriter:
    """Every kernel takes the routine's buffers, then `means` if it is a backward, and then the routine's scalars."""

    def __init__(
        self, routine: ir.Routine, values: Sequence[float], target: GpuTarget, misaligned: Sequence[int] = ()
    ) -> None:
        self._routine, self._values, self._target, self._misaligned = routine, values, target, misaligned
        self._formula, self._scale = Formula.parse(routine.options[0]), constant(routine.options[1], "float32")
        names, self._tables = attention.tensor_names(routine)
        self._layouts = dict(zip(names, routine.operands + routine.results))
        query, key = self._layouts["query"], self._layouts["key"]
        (self._batch, self._heads, queries, width), (_, self._key_heads, keys, _) = query.sizes, key.sizes
        self.scratch = 0
        if routine.name == attention.BACKWARD:
            self.scratch = math.prod(map(self._value, query.sizes[:3]))
            self._layouts["means"] = ir.KernelLayout("float32", query.sizes[:3], ())
        self._is_narrow = all(map(self._fits_int32, self._layouts.values())) and self.scratch < 2**31
        self._width, self._padded = self._value(width), max(round_up(self._value(width), 2), _SMALLEST_DOT)
        self._type = type_text(query.dtype)
        # Exact float32 products do not use the tensor cores, and need more registers.
        block = 32 if query.dtype == "float32" or self._padded > 128 else 64
        self._queries = _Side(queries, block if self._value(queries) > _SMALLEST_DOT else _SMALLEST_DOT, 2, QUERY_TILE)
        self._keys = _Side(keys, block, 3, KEY_TILE)
        self._group = f"({ir.size_text(self._heads)} // {ir.size_text(self._key_heads)})"
        self._functions: dict[str, str] = {}

    def kernels(self) -> list[tuple[TritonSource, int]]:
        """Each with its number of programs, in the order in which they must run."""
        batch, heads = self._value(self._batch), self._value(self._heads)
        by_queries = batch * heads * tile_count([self._value(self._queries.size)], [self._queries.block])
        if self._routine.name == attention.FORWARD:
            return [(self._source("forward", self._forward()), by_queries)]
        if self._routine.name == attention.TABLE_BACKWARD:
            elements = math.prod(map(self._value, self._layouts["grad_table"].sizes))
            clearing = self._source("clear", self._clear()), tile_count([elements], [_CLEARED_AT_ONCE])
            return [clearing, (self._source("grad_table", self._grad_table()), by_queries)]
        by_keys = batch * self._value(self._key_heads) * tile_count([self._value(self._keys.size)], [self._keys.block])
        first = self._source("grad_query", self._grad_query()), by_queries
        return [first, (self._source("grad_key", self._grad_key()), by_keys)]

    # The kernels

    def _forward(self) -> str:
        rows, columns = self._queries, self._keys
        step = f"""
            scores = {self._dot("own", f"tl.trans({self._load('key', 'key_head', 'others')})")} * {self._scale}
            scores, slopes = {self._score_call(self._formula, "scores")}
            highest = tl.maximum(peak, tl.reduce(scores, 1, larger, keep_dims=True))
            shift = tl.where(highest == {_HIDDEN}, 0.0, highest)
            weights = tl.exp(scores - shift)
            decay = tl.exp(peak - shift)
            peak = highest
            total = total * decay + tl.reduce(weights, 1, add, keep_dims=True)
            mixed = {self._dot(f"weights.to({self._type})", self._load("value", "key_head", "others"), "mixed * decay")}
        """
        start = f"""
            own = {self._load("query", "head", "rows")}
            peak = {constant(-math.inf, "float32", (rows.block, 1))}
            total = {constant(0, "float32", (rows.block, 1))}
            mixed = {self._zeros(rows)}
        """
        end = f"""
            {self._store("output", "head", "mixed / tl.where(total == 0, 1.0, total)")}
            {self._store("logsumexp", "head", "peak + tl.log(total)")}
        """
        return _joined(self._by_queries(), start, self._walk(rows, columns, step), end)

    def _grad_query(self) -> str:
        step = f"""
            scores, slopes = {self._score_call(self._formula, "centred")}
            grads = tl.exp(scores - shift) * slopes
            total = {self._dot(f"grads.to({self._type})", "keys", "total")}
        """
        start = _joined(self._store("means", "head", "mean"), f"total = {self._zeros(self._queries)}")
        end = self._store("grad_query", "head", f"total * {self._scale}")
        return _joined(self._backward_by_queries(start, step), end)

    def _grad_table(self) -> str:
        score = self._formula._replace(results=self._formula.results[:1])
        step = f"""
            modified, slopes = {self._score_call(score, "centred")}
            {self._score_call(self._formula, "tl.exp(modified - shift) * centred", scatters=True)}
        """
        return self._backward_by_queries("", step)

    def _backward_by_queries(self, start: str, step: str) -> str:
        """`centred` is the gradient of the weights less its weighted mean, which is all that softmax's needs."""
        own = f"""
            own = {self._load("query", "head", "rows")}
            grad = {self._load("grad_output", "head", "rows")}
            terms = grad.to(tl.float32) * {self._load("output", "head", "rows")}.to(tl.float32)
            mean = tl.reduce(terms, 1, add, keep_dims=True) - {self._load("grad_logsumexp", "head", "rows")}
            shift = {self._load("logsumexp", "head", "rows")}
            shift = tl.where(shift == {_HIDDEN}, 0.0, shift)
        """
        products = f"""
            keys = {self._load("key", "key_head", "others")}
            scores = {self._dot("own", "tl.trans(keys)")} * {self._scale}
            centred = {self._dot("grad", f"tl.trans({self._load('value', 'key_head', 'others')})")} - mean
        """
        return _joined(self._by_queries(), own, start, self._walk(self._queries, self._keys, _joined(products, step)))

    def _grad_key(self) -> str:
        """One program sums over all the heads of queries that share its keys, so nothing is added atomically."""
        rows, columns = self._keys, self._queries
        step = f"""
            queries = {self._load("query", "head", "others")}
            grad = {self._load("grad_output", "head", "others")}
            shift = {self._load("logsumexp", "head", "columns")}
            scores = {self._dot("own", "tl.trans(queries)")} * {self._scale}
            centred = {self._dot("values", "tl.trans(grad)")} - {self._load("means", "head", "columns")}
            scores, slopes = {self._score_call(self._formula, "centred", rows_are_keys=True)}
            weights = tl.exp(scores - tl.where(shift == {_HIDDEN}, 0.0, shift))
            value_total = {self._dot(f"weights.to({self._type})", "grad", "value_total")}
            key_total = {self._dot(f"(weights * slopes).to({self._type})", "queries", "key_total")}
        """
        start = f"""
            own = {self._load("key", "key_head", "rows")}
            values = {self._load("value", "key_head", "rows")}
            key_total = {self._zeros(rows)}
            value_total = {self._zeros(rows)}
            for member in tl.range(0, {self._group}):
                head = key_head * {self._group} + member
        """
        end = f"""
            {self._store("grad_key", "key_head", f"key_total * {self._scale}")}
            {self._store("grad_value", "key_head", "value_total")}
        """
        walk = textwrap.indent(self._walk(rows, columns, step), "    ")
        return f"{_joined(self._place(rows, 'key_head', self._key_heads), start)}\n{walk}\n{_joined(end)}"

    def _clear(self) -> str:
        sizes = [ir.size_text(size) for size in self._layouts["grad_table"].sizes]
        return _joined(f"""
            places = {self._wide("tl.program_id(0)")} * {_CLEARED_AT_ONCE} + tl.arange(0, {_CLEARED_AT_ONCE})
            tl.store(grad_table + places, 0.0, places < {" * ".join([constant(1, "int64"), *sizes])})
        """)

    # Blocks

    def _place(self, rows: _Side, head: str, heads: ir.KernelSize) -> str:
        blocks = rows.pieces(rows.block)
        return _joined(f"""
            origin = tl.program_id(0) % {blocks} * {rows.block}
            {head} = tl.program_id(0) // {blocks} % {ir.size_text(heads)}
            batch = tl.program_id(0) // {blocks} // {ir.size_text(heads)}
            rows = origin + tl.arange(0, {rows.block})[:, None]
            depth = tl.arange(0, {self._padded})[None, :]
        """)

    def _by_queries(self) -> str:
        return _joined(self._place(self._queries, "head", self._heads), f"key_head = head // {self._group}")

    def _walk(self, rows: _Side, columns: _Side, step: str) -> str:
        """Runs `step` on each visible block. A first pass over the flags finds where those begin and end."""
        tiles = columns.pieces(columns.tile)
        place = ["batch", "head", "", ""]
        place[rows.dim], place[columns.dim] = "own_tiles", "tiles"
        inside = f"(own_tiles < {rows.pieces(rows.tile)}) & (tiles < {tiles})"
        flags = f"tl.load({self._address('visible', place)}, {inside}, 0)"
        loops = f"""
            own_tiles = origin // {rows.tile} + tl.arange(0, {max(rows.block // rows.tile, 1)})[:, None]
            end = {constant(0, "int32")}
            first = end + {tiles}
            for chunk in tl.range(0, {tiles}, {_FLAGS_AT_ONCE}):
                tiles = chunk + tl.arange(0, {_FLAGS_AT_ONCE})[None, :]
                shown = {flags} != 0
                first = tl.minimum(first, tl.reduce(tl.where(shown, tiles, {tiles}), None, smaller))
                end = tl.maximum(end, tl.reduce(tl.where(shown, tiles + 1, 0), None, larger))
            first = first * {columns.tile} // {columns.block} * {columns.block}
            for start in tl.range(first, end * {columns.tile}, {columns.block}):
                tiles = start // {columns.tile} + tl.arange(0, {columns.block // columns.tile})[None, :]
                if tl.reduce({flags}.to(tl.int32), None, larger) != 0:
                    others = start + tl.arange(0, {columns.block})[:, None]
                    columns = start + tl.arange(0, {columns.block})[None, :]
        """
        return f"{_joined(loops)}\n{textwrap.indent(_joined(step), ' ' * 8)}"

    def _score_call(self, formula: Formula, slopes: str, rows_are_keys: bool = False, scatters: bool = False) -> str:
        rows, columns = (self._keys, self._queries) if rows_are_keys else (self._queries, self._keys)
        tables = [self._layouts[name] for name in self._tables]
        body = formula_kernel(formula, tables, rows_are_keys, self._layouts["grad_table"] if scatters else None)
        extents = self._batch, self._heads, rows.size, columns.size
        writer = ScoreWriter(body, extents, (rows.block, columns.block), self._values, self._target)
        name = "add_to_table" if scatters else "score_function"
        self._functions |= writer.functions(name)
        memory = [role for role in writer.roles if role not in (SCORES, SLOPES)]
        pointers = ["grad_table" if role == GRADIENT else self._tables[int(role)] for role in memory]
        sizes = map(ir.size_text, writer.sizes)
        return f"{name}({', '.join(['scores', slopes, 'batch', 'head', 'rows', 'columns', *pointers, *sizes])})"

    def _dot(self, left: str, right: str, total: str = "None") -> str:
        return f"tl.dot({left}, {right}, {total}, input_precision='ieee')"

    def _zeros(self, rows: _Side) -> str:
        return constant(0, "float32", (rows.block, self._padded))

    # Memory

    def _value(self, size: ir.KernelSize) -> int:
        return value_of(size, self._values)

    def _fits_int32(self, layout: ir.KernelLayout) -> bool:
        extents = [*map(self._value, layout.sizes)]
        return fits_int32(affine_range(ir.Affine(layout.strides, layout.offset), extents, self._values))

    def _wide(self, index: str) -> str:
        return index if self._is_narrow else f"{index}.to(tl.int64)"

    def _address(self, name: str, place: Sequence[str]) -> str:
        layout = self._layouts[name]
        if name == "means":  # It is dense, and its strides are not among the scalars.
            batch, head, line = map(self._wide, place)
            return f"means + ({batch} * {ir.size_text(self._heads)} + {head}) * {self._queries.size_text} + {line}"
        terms = [f"{self._wide(index)} * {ir.size_text(stride)}" for index, stride in zip(place, layout.strides)]
        return " + ".join([name, ir.size_text(layout.offset), *terms])

    def _lines(self, name: str, head: str, lines: str) -> tuple[str, str]:
        """The pointers to some lines of one head, and their mask. A line is a vector or a single number."""
        sizes = self._layouts[name].sizes
        mask = f"({lines} < {ir.size_text(sizes[2])})"
        if len(sizes) == 4 and self._padded != self._width:
            mask += f" & (depth < {self._width})"
        return self._address(name, ["batch", head, lines, "depth"][: len(sizes)]), mask

    def _load(self, name: str, head: str, lines: str) -> str:
        return f"tl.load({', '.join(self._lines(name, head, lines))}, 0.0)"

    def _store(self, name: str, head: str, value: str) -> str:
        pointers, mask = self._lines(name, head, "rows")
        return f"tl.store({pointers}, ({value}).to({type_text(self._layouts[name].dtype)}), {mask})"

    def _source(self, kind: str, body: str) -> TritonSource:
        name = f"firesteel_attention_{kind}_{zlib.crc32(self._routine.text.encode()):08x}"
        parameters = [*self._layouts, *(f"s{place}" for place in range(len(self._values)))]
        signature = ["*" + signature_type(layout.dtype) for layout in self._layouts.values()]
        signature += ["i32" if fits_int32((value, value)) else "i64" for value in self._values]
        aligned = [place for place in range(len(self._layouts)) if place not in self._misaligned]
        aligned += [place for place, value in enumerate(self._values, len(self._layouts)) if value % 16 == 0]
        functions = [jit_function(each, "ab", [f"return {result}"]) for each, result in _COMBINERS.items()]
        functions += [*self._functions.values(), jit_function(name, parameters, body.splitlines())]
        self._functions = {}
        warps = 4 if self._padded <= 64 else 8
        text = "\n\n".join(functions)
        return TritonSource(name, text, tuple(signature), tuple(aligned), warps, self._target.capability)


def _joined(*parts: str) -> str:
    return "\n".join(textwrap.dedent(part).strip() for part in parts if part)
