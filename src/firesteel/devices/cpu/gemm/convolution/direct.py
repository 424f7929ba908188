"""A convolution as an indirect GEMM. A task is a chunk of output pixels by a block of filters."""

from typing import NamedTuple

from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.gemm import native
from firesteel.devices.cpu.gemm.convolution import tiles, weights, workers
from firesteel.devices.cpu.gemm.convolution.addresses import AddressTables
from firesteel.devices.cpu.gemm.convolution.geometry import Convolution, loops
from firesteel.devices.cpu.gemm.convolution.tiles import IndirectProduct, Tiles
from firesteel.devices.cpu.gemm.native import ELEMENT, ENTRY, STATUS, Field, at
from firesteel.devices.cpu.gemm.tiling import Tiling
from firesteel.devices.cpu.values import PTR, IRValue, ceil_div


class Direct(NamedTuple):
    convolution: Convolution
    tiles: Tiles
    pack: Field  # 0 if the weight is packed already
    tap_pitch: Field
    merged: Field  # how many taps across are one run of memory
    block: Field  # filters, in whole panels
    groups: Field  # in a block, which then has all their filters
    chunk: Field  # pixels
    in_order: Field  # whether the weights of one block follow those of the last in memory


def _counts(direct: Direct, tiling: Tiling, threads: IRValue) -> tuple[IRValue, IRValue, IRValue]:
    """The blocks, the parts that the pixels are cut into, and the chunks in a part.

    With a part each, workers all read the weights, and the same pixels stay with the same core from layer to layer.
    With one part they all read the image. The smaller of the two is the one to share.
    """
    builder, geometry = threads.builder, direct.convolution.geometry
    activations = 2 * geometry.pixels // threads * (geometry.channels + geometry.filters)
    weights_are_smaller = activations > geometry.taps * geometry.channels * geometry.filters
    parts = builder.select(weights_are_smaller & (geometry.pixels >= threads * tiling.rows), threads, 1)
    blocks = ceil_div(geometry.groups, direct.groups) * ceil_div(geometry.filters, direct.block)
    return blocks, parts, ceil_div(geometry.pixels, direct.chunk * parts)


def _emit_worker(builder: Builder, tiling: Tiling) -> None:
    direct = native.read(builder, Direct, builder.arguments[0])
    geometry, _, weight, _, bias, store = direct.convolution
    blocks, parts, chunks = _counts(direct, tiling, workers.count(builder))
    packs, held, strips = direct.pack.ne(0), workers.Held(builder), ceil_div(geometry.pixels, tiling.rows)
    panel_pitch, in_group = geometry.taps * direct.tap_pitch, ceil_div(geometry.filters, direct.block)
    group_size = direct.block // tiling.columns * panel_pitch
    tables = AddressTables(builder, direct.convolution, direct.chunk, direct.merged)
    own, *areas = native.scratch(builder, [builder.select(packs, direct.groups * group_size, 0), *tables.sizes])
    tables.place(areas)
    with workers.each_task(builder) as task:
        part, block, chunk = task // chunks // blocks, task // chunks % blocks, task % chunks
        first_group, first_filter = block // in_group * direct.groups, block % in_group * direct.block
        groups = builder.min(geometry.groups - first_group, direct.groups)
        filters = builder.min(geometry.filters - first_filter, direct.block)
        first_column, columns = first_group * geometry.filters + first_filter, groups * filters
        with builder.when(packs), held.unless(block), builder.loop(0, groups) as group:
            panels, ranges = at(own, ELEMENT, group * group_size), (first_filter, filters, 0, geometry.channels)
            weights.pack(builder, direct.pack, panels, direct.tap_pitch, first_group + group, *ranges)
        panel = first_group * ceil_div(geometry.filters, tiling.columns) + first_filter // tiling.columns
        packed = builder.select(packs, own, at(weight.address, ELEMENT, panel * panel_pitch))
        # Each chunk fetches its share of the next block's weights.
        following = at(weight.address, ELEMENT, (first_column + columns) * geometry.channels * geometry.taps)
        following = builder.select(packs, following, at(packed, ELEMENT, groups * group_size))
        fetches = direct.in_order.ne(0) & (block + 1 < blocks)
        share = builder.select(fetches, ceil_div(group_size * ELEMENT, chunks), 0)

        first, end = (strips * (part * chunks + chunk + n) // (parts * chunks) * tiling.rows for n in (0, 1))
        end = builder.min(end, geometry.pixels)
        with loops(builder, *(axis.spread for axis in geometry.axes)) as phase:
            rows = tables.fill(first, end, phase, direct.tap_pitch * ELEMENT)
            with builder.loop(0, groups) as group:
                column = (first_column + group * filters) * ELEMENT
                product = IndirectProduct(
                    rows=rows,
                    columns=filters,
                    depth=geometry.channels * direct.merged,
                    sources=tables.sources,
                    source_shift=(first_group + group) * geometry.channels * ELEMENT,
                    weights=at(packed, ELEMENT, group * group_size),
                    panel_pitch=panel_pitch,
                    targets=tables.targets,
                    target_shift=column,
                    bias=builder.select(bias.base.ne(0), bias.address + column, 0),
                    runs=tables.runs,
                    run_starts=tables.run_starts,
                    table_pitch=tables.pitch,
                    ahead=builder.select(fetches, at(following, share, chunk * groups + group), tables.sources),
                    ahead_bytes=share,
                )
                tiles.multiply(builder, direct.tiles, product)
        store.run(builder, 0, first, end - first, first_column, columns)


def emit_direct(module: Module, tiling: Tiling) -> None:
    """A routine whose slots are a `Direct`."""
    with module.function(workers.WORKER, workers.PARAMETERS, STATUS, exported=False) as builder:
        _emit_worker(builder, tiling)
    with module.function(ENTRY, [PTR], STATUS) as builder:
        direct = native.read(builder, Direct, builder.arguments[0])
        geometry = direct.convolution.geometry
        depth = builder.max(geometry.channels * geometry.taps, tiling.columns)
        work = builder.max(geometry.pixels, tiling.rows) * geometry.groups * geometry.filters * depth
        threads = workers.repaid_by(work)
        blocks, parts, chunks = _counts(direct, tiling, threads)
        builder.ret(workers.run(builder, builder.arguments[0], blocks * parts * chunks, threads))
