"""Chooses a convolution's form and its blocks. A symbolic size counts as it was traced; any other runs too."""

import math
from typing import Literal, NamedTuple

from firesteel.devices.cpu.gemm.convolution import depthwise, weights
from firesteel.devices.cpu.gemm.convolution.depthwise import Strip
from firesteel.devices.cpu.gemm.convolution.transforms import OUTPUTS, POINTS, TAPS
from firesteel.devices.cpu.gemm.convolution.winograd import filter_plane
from firesteel.devices.cpu.gemm.tiling import Tiling
from firesteel.devices.cpu.values import ceil_div, round_up

_ENOUGH_TASKS = 16
_MOST_STRIPS = 768  # in a chunk, over all phases, which bounds the tables of addresses
_FEW_PATCHES = 64
_KEPT_FILTERS = 640 << 10  # elements of evaluated filters, which the last level of cache holds for each worker


class LayerShape(NamedTuple):
    """The options of a routine. The tuples have an entry for each spatial dimension."""

    transposed: bool
    groups: int
    channels: int  # in a group
    filters: int
    window: tuple[int, ...]
    strides: tuple[int, ...]
    paddings: tuple[int, ...]  # in front; what is behind follows from the sizes
    dilations: tuple[int, ...]
    likely_outputs: tuple[int, ...]  # the images, then the spatial sizes
    packed: bool = False  # whether the weight comes from `prepacking`

    @property
    def taps(self) -> int:
        return math.prod(self.window)

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.channels == self.filters == 1

    @property
    def patches(self) -> int:
        *planes, height, width = self.likely_outputs
        return max(math.prod(planes) * ceil_div(height, OUTPUTS) * ceil_div(width, OUTPUTS), 1)

    @property
    def depth(self) -> int:
        """Of the GEMMs in Winograd's form."""
        return self.channels * self.taps // TAPS**2


class Blocking(NamedTuple):
    filters: int
    channels: int
    chunk: int  # pixels or patches


def _share(total: int, limit: int, multiple: int) -> int:
    """The size, a multiple, that cuts `total` into the fewest equal parts of about `limit` at most."""
    total = max(total, 1)
    return round_up(ceil_div(total, ceil_div(total, max(limit // multiple, 1) * multiple)), multiple)


def strip_of(shape: LayerShape, tiling: Tiling) -> Strip:
    run = shape.window[-1] if shape.window[-1] <= depthwise.WIDEST_RUN and shape.dilations[-1] == 1 else 1
    lanes = min(tiling.lanes, 1 << shape.groups.bit_length() - 1)
    return Strip(run, 1 if shape.transposed else shape.strides[-1], lanes)


def merged_taps(shape: LayerShape) -> int:
    """With few channels a run is short, and it pays to read all the taps across as one."""
    apart = (shape.transposed and shape.strides[-1] > 1) or shape.groups > 1 or shape.dilations[-1] > 1
    return 1 if apart or shape.channels >= 16 else shape.window[-1]


def groups_in_block(shape: LayerShape, tiling: Tiling) -> int:
    """Small groups share a task, and with it the tables of addresses and the cache lines of the image."""
    elements = shape.channels * shape.taps * round_up(shape.filters, tiling.columns)
    return _share(shape.groups, min(tiling.block_elements // elements, 128 // shape.filters), 1)


def direct_blocking(shape: LayerShape, tiling: Tiling) -> Blocking:
    """A block of filters stays in the second-level cache, and a chunk of its results, for the store, in the first."""
    phases, groups = math.prod(shape.strides) if shape.transposed else 1, groups_in_block(shape, tiling)
    pixels = ceil_div(math.prod(shape.likely_outputs), phases)
    filters = _share(shape.filters, tiling.block_elements // (shape.channels * shape.taps), tiling.columns)
    chunk = _share(pixels, min(max(6144 // (groups * filters), 4 * tiling.rows), tiling.chunk), tiling.rows)
    blocks = ceil_div(_ENOUGH_TASKS, shape.groups * ceil_div(max(pixels, 1), chunk))
    if groups == 1 and blocks > ceil_div(shape.filters, filters):
        filters = _share(shape.filters, shape.filters // blocks, tiling.columns)
    return Blocking(filters, shape.channels, min(chunk * phases, _MOST_STRIPS * tiling.rows))


def band_role(shape: LayerShape, tiling: Tiling, threads: int) -> Literal["window", "pixel", "first"] | None:
    """Its `Match.band`. Each thread makes again the lines that it shares with another, so it needs enough others."""
    if shape.transposed or len(shape.window) != 2:
        return None
    if shape.is_depthwise:
        shared = (shape.window[0] - 1) * shape.dilations[0] + 1 - shape.strides[0]
        return (
            "window" if math.prod(shape.likely_outputs[:2]) * shape.strides[0] >= 3 * threads * max(shared, 1) else None
        )
    if shape.groups > 1 or shape.channels * shape.filters * shape.taps > 1.5 * tiling.block_elements:
        return None
    if (shape.window, shape.strides, shape.paddings) == ((1, 1), (1, 1), (0, 0)):
        return "pixel"
    return None if suits_winograd(shape, tiling) else "first"


def suits_winograd(shape: LayerShape, tiling: Tiling) -> bool:
    """Whether it saves time, once the evaluation of patches and filters and the outputs past the edge are counted."""
    if (shape.window[-2:], shape.strides[-2:], shape.dilations[-2:]) != ((TAPS, TAPS), (1, 1), (1, 1)):
        return False
    if shape.groups > 1 or min(shape.channels, shape.filters) < 16 or (shape.transposed and shape.strides[0] > 1):
        return False
    transforms = 1 + 6 / shape.depth + 6 / shape.filters
    return POINTS * (max(shape.patches, 4) * transforms + 6) * 1.15 < TAPS**2 * math.prod(shape.likely_outputs)


def is_ragged(shape: LayerShape, tiling: Tiling) -> bool:
    return bool(shape.channels % tiling.lanes or shape.filters % tiling.lanes)


def keeps_filters(shape: LayerShape) -> bool:
    """Whether a block's evaluated filters serve many chunks. If not, a slice of them is used while it is cached."""
    small = POINTS * shape.depth * shape.filters <= _KEPT_FILTERS
    return shape.patches > _FEW_PATCHES or (shape.packed and small)


def winograd_blocking(shape: LayerShape, tiling: Tiling) -> Blocking:
    if not keeps_filters(shape):
        channels = _share(
            shape.channels,
            tiling.block_elements * shape.channels // (POINTS * tiling.columns * shape.depth),
            tiling.lanes,
        )
        return Blocking(tiling.columns, channels, max(shape.patches, 4))
    filters = _share(shape.filters, max(_KEPT_FILTERS // (POINTS * shape.depth), 64), tiling.columns)
    strips = 3 if shape.depth + filters <= 128 else 4
    chunks = round_up(ceil_div(shape.patches, strips * tiling.rows), 2)
    return Blocking(filters, shape.channels, max(ceil_div(shape.patches, chunks), 4))


def stores_evaluated(shape: LayerShape, tiling: Tiling) -> bool:
    return shape.packed and suits_winograd(shape, tiling) and keeps_filters(shape)


def packed_elements(shape: LayerShape, tiling: Tiling) -> int:
    panels = shape.groups * ceil_div(shape.filters, tiling.columns)
    elements = panels * shape.taps * weights.tap_pitch(tiling, shape.channels)
    if not stores_evaluated(shape, tiling):
        return elements
    block = winograd_blocking(shape, tiling).filters
    return elements + ceil_div(shape.filters, block) * POINTS * filter_plane(block, shape.depth)


def gradient_blocking(shape: LayerShape, tiling: Tiling) -> Blocking:
    """The sums and both packed operands share the second-level cache."""
    merged, channels = merged_taps(shape), shape.channels
    if merged == 1:
        channels = min(_share(channels, 288 // shape.taps, tiling.lanes), channels)
    columns = shape.taps // merged * round_up(merged * channels, tiling.lanes)
    filters = _share(shape.filters, 128 if columns > 64 else 192, tiling.columns)
    return Blocking(filters, channels, min(max(40_000 // columns, 32), 128))


def winograd_gradient_blocking(shape: LayerShape, tiling: Tiling) -> Blocking:
    channels = _share(shape.channels, 32 if shape.patches <= 32 or shape.depth > shape.channels else 64, tiling.lanes)
    return Blocking(_share(shape.filters, 64, tiling.columns), channels, min(max(shape.patches, 8), 32))
