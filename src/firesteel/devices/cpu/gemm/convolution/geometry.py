"""How a routine sees a convolution: three axes of channels-last pixels, whatever its rank.

A transposed convolution is an ordinary one with reversed taps, over an image whose pixels lie `spread` apart with
zeros between them. No kernel visits all those zeros. The gradient of an image is such a convolution too.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from firesteel.devices.cpu.builder import Builder
from firesteel.devices.cpu.gemm.fused import Store
from firesteel.devices.cpu.gemm.native import ELEMENT, Field
from firesteel.devices.cpu.values import Index, IRValue

ADDRESS = 8
"""Bytes in an entry of a table of addresses."""


class Axis(NamedTuple):
    """Tap `t` of output `o` reads position `o * stride - padding + t * dilation`. Stride or spread is 1."""

    size: Field = 1
    outputs: Field = 1
    taps: Field = 1
    stride: Field = 1
    padding: Field = 0
    dilation: Field = 1
    spread: Field = 1

    def position(self, output: IRValue, tap: Index) -> IRValue:
        return output * self.stride - self.padding + self.dilation * tap


class Geometry(NamedTuple):
    """`channels` and `filters` count those of one group."""

    images: Field
    groups: Field
    channels: Field
    filters: Field
    deep: Axis
    down: Axis
    across: Axis

    @property
    def axes(self) -> tuple[Axis, Axis, Axis]:
        return self.deep, self.down, self.across

    @property
    def taps(self) -> Field:
        return self.deep.taps * self.down.taps * self.across.taps

    @property
    def lines(self) -> Field:
        """A line is the output pixels that differ only along the last axis."""
        return self.images * self.deep.outputs * self.down.outputs

    @property
    def pixels(self) -> Field:
        return self.lines * self.across.outputs

    @property
    def image_pitch(self) -> Field:
        """Bytes from one pixel of the image to the next."""
        return self.groups * self.channels * ELEMENT

    @property
    def line_pitch(self) -> Field:
        return self.across.size * self.image_pitch

    @property
    def result_pitch(self) -> Field:
        return self.groups * self.filters * ELEMENT

    def locate(self, line: IRValue) -> tuple[IRValue, IRValue, IRValue]:
        """A line's image, and its position along the first two axes."""
        plane = line // self.down.outputs
        image = plane // self.deep.outputs
        return image, plane - image * self.deep.outputs, line - plane * self.down.outputs

    def image_line(self, image: IRValue, z: IRValue, y: IRValue) -> tuple[IRValue, IRValue]:
        """The number of a line of the images, and whether there is such a line."""
        number = (image * self.deep.size + z) * self.down.size + y
        return number, is_within(z, self.deep.size) & is_within(y, self.down.size)


class Start(NamedTuple):
    """A float32 tensor's first element. A base of 0 stands for no tensor."""

    base: Field = 0
    offset: Field = 0

    @property
    def address(self) -> IRValue:
        return self.base + self.offset * ELEMENT


class Convolution(NamedTuple):
    """For the gradient of the weight, `result` is that of the result and is read, and `weight` is written."""

    geometry: Geometry
    image: Start
    weight: Start
    result: Start
    bias: Start = Start()
    store: Store = Store()


def is_within(position: IRValue, size: Index) -> IRValue:
    return position.builder.compare("ult", position, size)


@contextmanager
def loops(builder: Builder, *counts: Index) -> Iterator[list[IRValue]]:
    """A nest of loops from zero."""
    with ExitStack() as nest:
        yield [nest.enter_context(builder.loop(0, count)) for count in counts]
