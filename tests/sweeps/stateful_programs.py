"""Random programs that depend on more than their arguments' values, and call operators in less usual ways.

To the statements of `programs` these add arguments by keyword, custom operators, random operators, blocks such as
`inference_mode`, and reads of global modes. Each program is called several times, while the modes, the inputs' being
inference tensors, and the sizes change. Sizes are often 0 or 1.
"""

import ast
import dataclasses

from sweeps import custom_operators  # noqa: F401 (defines torch.ops.fuzz)
from sweeps.modes import MODES, QUERIES
from sweeps.programs import KINDS, Call, ProgramGenerator, templates

# Every argument is named, in the order of the signature. `_shuffled` then picks a way to pass them.
KEYWORDS = dict(
    view="""
    torch.narrow(input={x}, dim={d}, start=0, length=1) | {x}.narrow(dim={d}, start=-1, length=1)
    torch.tensor_split(input={x}, sections=2, dim={d})[0] | torch.tensor_split(input={x}, indices=[1], dim={d})[1]
    torch.transpose(input={x}, dim0={d}, dim1={k}) | torch.select(input={x}, dim={d}, index={end})
    torch.split(tensor={x}, split_size_or_sections=2, dim={d})[0] | torch.chunk(input={x}, chunks=2, dim={d})[0]
    torch.diagonal(input={x}, offset={end}, dim1={d}, dim2={k}) | torch.movedim(input={x}, source={d}, destination={k})
    torch.reshape(input={x}, shape=[-1]) | torch.flatten(input={x}, start_dim={d}, end_dim=-1)
    {x}.unfold(dimension={d}, size=1, step={n}) | torch.permute(input={x}, dims={order}) | {x}.expand(size={x}.shape)
    torch.unsqueeze(input={x}, dim={d}) | torch.ops.aten.slice({x}, dim={d}, start=1, end=None, step={n})
    {x}.contiguous(memory_format=torch.contiguous_format) | torch.unflatten(input={x}, dim={d}, sizes=[1, -1])
    """,
    exact="""
    torch.sub(input={x}, other={y}, alpha=2) | torch.where(condition={e} > 0, input={y}, other={z})
    torch.clamp(input={e}, min=-1, max={n}) | torch.cat(tensors=[{x}, {y}], dim={d}) | {x}.to(dtype=torch.{float})
    F.pad(input={x}, pad=({n}, 0), mode='constant', value=1) | torch.roll(input={x}, shifts={n}, dims={d})
    torch.amax(input={e}, dim={d}, keepdim={keep}) | torch.masked_fill(input={x}, mask={e} < 0, value={s})
    torch.repeat_interleave(input={x}, repeats=2, dim={d}) | torch.full_like(input={x}, fill_value={n})
    {x} * {x}.size(dim={d}) | {x} * torch.numel(input={y}) | {x} + torch.is_floating_point(input={y})
    torch.argmax(input={e}, axis={d}, keepdims={keep}) | torch.tril(input={x}, diagonal={end})
    {x} + torch.arange(start=1, end={x}.shape[-1] + 1, step=1, device=DEVICE) | {x}.type_as(other={y}.float())
    """,
    sum="torch.sum(input={x}, dim={d}, keepdim={keep}) | torch.cumsum(input={x}, dim={d})",
    rounded="""
    F.softmax(input={e}, dim={d}) | F.layer_norm(input={e}, normalized_shape={e}.shape[-1:], eps=0.1)
    F.linear(input={x}, weight={y}) | torch.matmul(input={x}, other={x}.mT) | torch.lerp(input={x}, end={y}, weight=0.3)
    """,
    write="""
    {w}.add_(other={y}, alpha=2) | {w}.masked_fill_(mask={e} > 0, value={s}) | {w}.fill_(value={s})
    {w}.copy_(other={y}) | torch.neg(input={y}, out={w}.view_as({y}))
    """,
)
CUSTOM = dict(
    exact="""
    torch.ops.fuzz.scale(x={x}, factor={n}, negate={keep}) | torch.ops.fuzz.scale.default(x={x})
    torch.ops.fuzz.noise({x}.detach()) | torch.ops.fuzz.noise({x}.detach()) - torch.ops.fuzz.noise({x}.detach())
    torch.ops.fuzz.count({x}.detach()) | torch.ops.fuzz.count({x}.detach()) - torch.ops.fuzz.count({x}.detach())
    """,
    write="torch.ops.fuzz.bump_(x={w}, amount={n})",
    effect="""
    torch.ops.fuzz.record(x={e}.detach(), label={n}) | torch.ops.fuzz.count({x}.detach())
    torch.ops.fuzz.noise({x}.detach())
    """,
)
RANDOM = dict(
    draw="""
    torch.rand_like({x}) | torch.randn_like({x}) | torch.randint_like({x}, 5) | torch.rand({x}.shape, device=DEVICE)
    torch.randn({x}.shape, dtype=torch.{float}, device=DEVICE) | torch.randperm({x}.shape[{d}], device=DEVICE)
    torch.randint(low=-3, high=4, size={x}.shape, device=DEVICE) | torch.bernoulli(torch.full_like({x}, 0.25))
    torch.empty_like({x}).uniform_(-1, 2) | torch.empty_like({x}).exponential_() | torch.empty_like({x}).bernoulli_(0.3)
    torch.multinomial(torch.ones({x}.shape[{d}], device=DEVICE), 2, True) | F.dropout(torch.ones_like({x}), 0.5)
    """,
    exact="""
    F.dropout(input={x}, p=0.5, training=True) | F.dropout({x}, 0.75) | F.dropout({x}, 0.5) - F.dropout({x}, 0.5)
    {x} * (torch.rand_like({x}) < 0.5) | {x} + torch.randint_like({x}, 3) | F.dropout1d({x}, 0.5)
    """,
    rounded="{x} + torch.randn_like({x}) | F.dropout({x}, 0.1) | torch.rand_like({x}) - torch.rand_like({x})",
    write="{w}.bernoulli_(0.5) | {w}.random_(0, 2) | F.dropout({w}, 0.5, inplace=True)",
    rounded_write="{w}.uniform_() | {w}.normal_(mean=1, std=2)",
    effect="torch.rand_like({x}) | F.dropout({x}, 0.5) | torch.randn({x}.dim(), device=DEVICE)",
)
MODE_READS = dict(
    exact="""
    {x} * (2 if {query} else 3) | {x} + 1 if {query} else {x} - 1 | {x} * (2 if {y}.is_inference() else 3)
    {x} * (2 if {y}.requires_grad else 3) | {x} + torch.ones({x}.shape[-1:], device=DEVICE) | ({e} > 0) / 2
    {x}.to(torch.get_default_dtype()) | {x} * torch.tensor([0.5], device=DEVICE)
    """,
    rounded="{x} @ {x}.mT | F.linear({x}, {x}.flatten(0, -2))",
)
FAMILIES = [
    [(kind, template) for kind, table in family.items() for template in templates(table)]
    for family in (KEYWORDS, CUSTOM, RANDOM, MODE_READS)
]
BLOCKS = (
    *["torch.inference_mode()"] * 3,
    "torch.inference_mode(False)",
    "torch.no_grad()",
    "torch.enable_grad()",
    "torch.autocast(DEVICE, torch.bfloat16)",
    "torch.autocast(DEVICE, enabled=False)",
)
SIZES = (0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 9, 16, 17, 33)


def generate(seed, device="cpu", varying=0.3):
    """The program of this seed. In a share `varying` of all programs, the sizes change between calls."""
    return _StatefulGenerator(seed, device).program(varying)


class _StatefulGenerator(ProgramGenerator):
    def __init__(self, seed, device):
        super().__init__(seed, device)
        self.sizes = tuple(self.random.choices(SIZES, k=3))
        self.modes = self.random.sample(list(MODES), 2)  # Few, so that the program reads the ones that change.
        self.length = self.random.randint(2, 5)

    def program(self, varying):
        program = super().program(varying)
        return dataclasses.replace(program, dynamic=self.random.random() < 0.08 or None)

    def _draw_length(self):
        return self.length

    def _draw_calls(self, varying):
        resized, calls = self.random.random() < varying, []
        for number in range(self.random.choice((2, 2, 3))):
            sizes = calls[-1].sizes if calls else self.sizes
            if number and resized:
                sizes = tuple(self.random.choice((size, self.random.choice((0, 1, 1, 2, 6)))) for size in sizes)
            modes = tuple(mode for mode in self.modes if self.random.random() < 0.35)
            inference = tuple(f"x{index}" for index in range(3) if self.random.random() < 0.08)
            calls.append(Call(sizes, modes, inference))
        return [*calls, calls[0]]  # The last call finds its code among the others'.

    def _input_data(self, name, text):
        return f"as_inference({text}, {name!r} in inference)"

    def _draw_template(self):
        if self.random.random() < 0.35:
            kind = self.random.choice(list(KINDS))
            return kind, self.random.choice(KINDS[kind])
        return self.random.choice(self.random.choice(FAMILIES))

    def _draw_constants(self, rank):
        return super()._draw_constants(rank) | {"query": QUERIES[self.random.choice(self.modes)]}

    def _vary(self, line):
        line = self._shuffled(line)
        return f"with {self.random.choice(BLOCKS)}: {line}" if self.random.random() < 0.12 else line

    def _shuffled(self, line):
        """Passes the leading arguments of some calls by position, and the rest by keyword in a random order."""
        tree = ast.parse(line)
        for call in ast.walk(tree):
            if isinstance(call, ast.Call):
                while call.keywords and call.keywords[0].arg not in _KEYWORD_ONLY and self.random.random() < 0.25:
                    call.args.append(call.keywords.pop(0).value)
                self.random.shuffle(call.keywords)
        return ast.unparse(tree)


_KEYWORD_ONLY = {"alpha", "correction", "device", "dtype", "eps", "enabled", "inplace", "memory_format", "out", "value"}
