"""A convolution as an indirect GEMM. A task is a chunk of output pixels by a block of one group's filters."""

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
    chunk: Field  # pixels
    in_order: Field  # whether the weights of one block follow those of the last in memory


def _counts(direct: Direct, tiling: Tiling, threads: IRValue) -> tuple[IRValue, IRValue, IRValue]:
    """The blocks in a group, the parts that the pixels are cut into, and the chunks in a part.

    With a part each, workers all read the weights, and the same pixels stay with the same core from layer to layer.
    With one part they all read the image. The smaller of the two is the one to share.
    """
    builder, geometry = threads.builder, direct.convolution.geometry
    activations = 2 * geometry.pixels // threads * (geometry.channels + geometry.filters)
    by_pixels = (activations > geometry.taps * geometry.channels * geometry.filters) & (
        geometry.pixels >= threads * tiling.rows
    )
    parts = builder.select(by_pixels, threads, 1)
    return ceil_div(geometry.filters, direct.block), parts, ceil_div(geometry.pixels, direct.chunk * parts)


def _emit_worker(builder: Builder, tiling: Tiling) -> None:
    direct = native.read(builder, Direct, builder.arguments[0])
    geometry, _, weight, _, bias, store = direct.convolution
    blocks, parts, chunks = _counts(direct, tiling, workers.count(builder))
    packs, held, strips = direct.pack.ne(0), workers.Held(builder), ceil_div(geometry.pixels, tiling.rows)
    panel_pitch = geometry.taps * direct.tap_pitch
    block_size = direct.block // tiling.columns * panel_pitch
    tables = AddressTables(builder, direct.convolution, direct.chunk, direct.merged)
    own, *areas = native.scratch(builder, [builder.select(packs, block_size, 0), *tables.sizes])
    tables.place(areas)
    with workers.each_task(builder) as task:
        part, block = task // chunks // (geometry.groups * blocks), task // chunks % (geometry.groups * blocks)
        chunk = task % chunks
        group, first_filter = block // blocks, block % blocks * direct.block
        filters, column = builder.min(geometry.filters - first_filter, direct.block), group * geometry.filters
        with builder.when(packs), held.unless(block):
            weights.pack(
                builder, direct.pack, own, direct.tap_pitch, group, first_filter, filters, 0, geometry.channels
            )
        panel = group * ceil_div(geometry.filters, tiling.columns) + first_filter // tiling.columns
        packed = at(weight.address, ELEMENT, panel * panel_pitch)
        # Each chunk fetches its share of the next block's weights.
        following = at(weight.address, ELEMENT, (column + first_filter + filters) * geometry.channels * geometry.taps)
        following = builder.select(packs, following, at(packed, ELEMENT, block_size))
        fetches = direct.in_order.ne(0) & (block + 1 < geometry.groups * blocks)
        share = builder.select(fetches, ceil_div(block_size * ELEMENT, chunks), 0)

        first, end = (strips * (part * chunks + chunk + n) // (parts * chunks) * tiling.rows for n in (0, 1))
        end = builder.min(end, geometry.pixels)
        with loops(builder, *(axis.spread for axis in geometry.axes)) as phase:
            product = IndirectProduct(
                rows=tables.fill(first, end, phase, direct.tap_pitch * ELEMENT),
                columns=filters,
                depth=geometry.channels * direct.merged,
                sources=tables.sources,
                source_shift=group * geometry.channels * ELEMENT,
                weights=builder.select(packs, own, packed),
                panel_pitch=panel_pitch,
                targets=tables.targets,
                target_shift=(column + first_filter) * ELEMENT,
                bias=builder.select(bias.base.ne(0), bias.address + (column + first_filter) * ELEMENT, 0),
                runs=tables.runs,
                run_starts=tables.run_starts,
                table_pitch=tables.pitch,
                ahead=builder.select(fetches, at(following, share, chunk), tables.sources),
                ahead_bytes=share,
            )
            tiles.multiply(builder, direct.tiles, product)
        store.run(builder, 0, first, end - first, column + first_filter, filters)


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
        builder.ret(workers.run(builder, builder.arguments[0], geometry.groups * blocks * parts * chunks, threads))
