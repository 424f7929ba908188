"""Random programs of views, writes, broadcasts, reductions and mixed dtypes, as Python source.

A statement is kept only if eager runs it. Inputs are small multiples of a quarter, and each variable is known to be
*exact* (every correct compiler gets the same bits) or not. Only exact ones reach a step function such as `floor` or
`argmax`, so rounding can never be mistaken for a fault.
"""

import dataclasses
import random
import re
import string
from typing import NamedTuple

SIZES = (1, 2, 3, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 65)
FLOATS = ("float32",) * 6 + ("float64", "bfloat16", "float16")
INTEGERS = ("int64", "int64", "int32", "int16", "int8", "uint8", "bool")
PRELUDE = """\
import torch
import torch.nn.functional as F

def data(seed, sizes, dtype, special=False):
    values = torch.randint(-8, 9, sizes, generator=torch.Generator().manual_seed(seed))
    values = (values / 4 if dtype.is_floating_point else values.abs() // 4 if dtype == torch.bool else values).to(dtype)
    if special:
        values = values.masked_fill(values == 2, torch.inf).masked_fill(values == -2, torch.nan)
    return values.to(DEVICE)

def as_inference(tensor, wanted):
    with torch.inference_mode(wanted):
        return tensor.clone()
"""

# In a template, x is any variable, y and z others, e and g exact ones, and w one that may be written to. The other
# fields are drawn for the first of these: d and k dimensions, n a small count, s a number, and so on.
VIEWS = """
    {x}.transpose({d}, {k}) | {x}.permute({order}) | {x}.unsqueeze({d}) | {x}.squeeze({d}) | {x}.flatten()
    {x}[{span}] | {x}[..., {span}] | {x}[:, {span}] | {x}.select({d}, {end}) | {x}.diagonal(0, {d}, {k})
    {x}.reshape(-1, {x}.shape[{d}]) | {x}.unsqueeze({d}).expand(*[-1] * {d}, {n}, *{x}.shape[{d}:])
    {x}.unfold({d}, 2, {n}) | {x}.narrow({d}, 1, {x}.shape[{d}] - 1) | {x}.chunk(2, {d})[-1] | {x}.detach()
    {x}.contiguous() | {x}.view({x}.shape) | {x}.split([1, {x}.shape[{d}] - 1], {d})[1]
"""
EXACT = """
    {x} + {y} | {x} - {y} | {x} * {y} | {x} * {s} | {x} + {s} | {s} - {x} | -{x} | {x}.clone() | {x} * {x}
    {x}.unsqueeze(-1) * {y}.flatten()[:3] | {x} * torch.ones_like({y}) | {x} + torch.zeros_like({x}) | {x} / 2
    {x}.to(torch.{float}) | {e}.nan_to_num().clamp(-99, 99).to(torch.{signed}) | {e}.bool() | {e}.to(torch.uint8) ^ 1
    {e}.clamp(-9, 9).to(torch.float8_{eight}).float() | {e} > {g} | {e} == {g} | {e} <= {s} | {e}.abs() | {e}.relu()
    torch.where({e} > 0, {y}, {z}) | {x}.masked_fill({e} < 0, {s}) | torch.maximum({e}, {g}) | {e}.clamp(-1, 1)
    {e} // 3 | {e} % -3 | {e}.floor() | {e}.sign() | {e} & {g} | ~{e} | {e}.div({g}.abs() + 1, rounding_mode='trunc')
    {e}.amax({d}, {keep}) | {e}.min() | {e}.max({d}, {keep})[0] | {e}.argmax({d}) | {e}.argmin()
    {e}.any({d}) | {e}.all() | {e}.amin({d})
    torch.cat([{x}, {y}], {d}) | torch.stack([{x}, {x}], {d}) | {x}.flip({d}) | {x}.roll({n}, {d}) | {x}.tril({end})
    F.pad({x}, ({n}, {end}), value=1) | {x}.repeat_interleave(2, {d}) | {x}.repeat(*[1] * ({x}.dim() - 1), {n})
    {x}.index_select({d}, torch.arange({x}.shape[{d}], device=DEVICE).flip(0)) | {x}[({e} > 0).long() - 1]
    {x}.gather({d}, ({e} > 0).long() * ({x}.shape[{d}] - 1)) | {x} + torch.arange({x}.shape[-1], device=DEVICE)
    {x} * {x}.shape[{d}]
"""
SUMS = "{x}.sum({d}, {keep}) | {x}.sum() | {x}.sum(({d}, {k})) | {x} - {x}.sum({d}, True) | {x}.cumsum({d})"
ROUNDED = """
    {x}.tanh() | {x}.sigmoid() | {x}.tanh().exp() | ({x} * {x} + 1).rsqrt() | {x} / ({y} * {y} + 1) | F.gelu({x})
    F.silu({x}) | {x}.mean({d}, {keep}) | {x}.mean() | {x}.var({d}, correction=0) | {e}.softmax({d})
    {e}.logsumexp({d})
    {e}.log_softmax({d}) | F.layer_norm({e}, {e}.shape[-1:], eps=0.1) | {x} @ {y}.transpose(-1, -2) | {x} * 0.3
"""
WRITES = """
    {w}.add_({y}) | {w}.mul_({s}) | {w}.copy_({y}) | {w}.sub_({y}, alpha=2) | {w}.zero_() | {w}.neg_() | {w}.mul_({y})
    {w}[{span}] = {s} | {w}[..., {span}] *= 2 | {w}.select({d}, {end}).fill_({s}) | {w}.masked_fill_({e} > 0, {s})
    {w}[1:] = {w}[:-1].clone() | {w}.copy_({w}.flip({d})) | {w}.transpose({d}, {k})[0].add_(1) | {w}[{e} > 0] = {s}
    {w}.diagonal(0, {d}, {k}).mul_(3)
    {w}.index_add_(0, torch.zeros({y}.shape[0], dtype=torch.long, device=DEVICE), {y})
"""


def templates(table):
    return re.split(r" \| |\n +", table.strip())


KINDS = {
    kind: templates(table)
    for kind, table in dict(view=VIEWS, exact=EXACT, sum=SUMS, rounded=ROUNDED, write=WRITES).items()
}
WEIGHTS = dict(view=5, exact=7, sum=2, rounded=3, write=4)
# A subclass of the generator may also draw these kinds of statement: "rounded_write"; "effect", whose result is
# dropped; and "draw", whose result is random numbers and nothing else. A draw is named r0, r1..., is never written
# to, and must have eager's bits.


class Call(NamedTuple):
    sizes: tuple[int, int, int]
    modes: tuple[str, ...] = ()
    """Names from `modes.MODES`."""
    inference: tuple[str, ...] = ()
    """The inputs that are inference tensors."""


@dataclasses.dataclass(frozen=True)
class Program:
    """`setup` makes the arguments from the sizes a, b and c of each call."""

    setup: tuple[str, ...]
    arguments: tuple[str, ...]
    body: tuple[str, ...]
    results: tuple[str, ...]
    calls: tuple[Call, ...]
    device: str
    dynamic: bool | None = None

    @property
    def source(self):
        arguments = ", ".join(self.arguments)
        lines = [f"DEVICE = {self.device!r}", PRELUDE, "def inputs(a, b, c, inference):"]
        lines += [f"    {line}" for line in (*self.setup, "return locals()")]
        lines += ["", f"def program({arguments}):"]
        lines += [f"    {line}" for line in (*self.body, f"return {', '.join(self.results)},")]
        return "\n".join(lines) + "\n"

    def simplifications(self):
        """Programs with one call, result, statement, mode or block less. Some of them do not run."""
        for field in ("calls", "results", "body"):
            items = getattr(self, field)
            for index in reversed(range(len(items)) if len(items) > 1 else ()):
                yield dataclasses.replace(self, **{field: items[:index] + items[index + 1 :]})
        for index, call in enumerate(self.calls):
            for field in ("modes", "inference"):
                for dropped in getattr(call, field):
                    plainer = call._replace(**{field: tuple(name for name in getattr(call, field) if name != dropped)})
                    yield dataclasses.replace(self, calls=(*self.calls[:index], plainer, *self.calls[index + 1 :]))
        for index, line in enumerate(self.body):
            if line.startswith("with "):
                bare = line.partition(": ")[2]
                yield dataclasses.replace(self, body=(*self.body[:index], bare, *self.body[index + 1 :]))
        if self.dynamic:
            yield dataclasses.replace(self, dynamic=None)
        for name in re.findall(r"^(\w+) =", "\n".join(self.body), re.MULTILINE)[:-1]:
            if self.results != (name,):
                body = self.body[: next(i for i, line in enumerate(self.body) if line.startswith(f"{name} =")) + 1]
                yield dataclasses.replace(self, body=body, results=(name,))


def generate(seed, device="cpu", varying=0.1):
    """The program of this seed. A share `varying` of all programs are called again at other sizes."""
    return ProgramGenerator(seed, device).program(varying)


class ProgramGenerator:
    def __init__(self, seed, device):
        self.random, self.device = random.Random(seed), device
        self.sizes = tuple(self.random.choices(SIZES, k=3))
        if self.random.random() < 0.03:
            self.sizes = (0, *self.sizes[1:])
        self.setup, self.body, self.names, self.inexact = [], [], [], set()
        self.differentiable = self.random.random() < 0.3
        self.special = not self.differentiable and self.random.random() < 0.1

    def program(self, varying):
        for number in range(self.random.choice((1, 2, 2, 3))):
            self._add_input(f"x{number}")
        arguments = tuple(self.names)
        self._replay()
        length = self._draw_length()
        for _ in range(100):
            if len(self.body) < length:
                self._try_statement()
        made = self.names[len(arguments) :]
        unread = [name for name in made if "\n".join(self.body).count(name) == 1]
        results = [*unread, *self.random.choices(self.names, k=self.random.randint(not unread, 2))]
        calls = tuple(self._draw_calls(varying))
        return Program(tuple(self.setup), arguments, tuple(self.body), tuple(results), calls, self.device)

    def _draw_length(self):
        return self.random.randint(2, 7)

    def _draw_calls(self, varying):
        calls = [self.sizes]
        if self.random.random() < varying:
            for choices in (SIZES[1:], (0, 1, 1, 2, 6, 18)):
                calls.append(tuple(self.random.choice((size, self.random.choice(choices))) for size in calls[-1]))
        return map(Call, calls)

    def _draw_template(self):
        kind = self.random.choices(list(WEIGHTS), list(WEIGHTS.values()))[0]
        return kind, self.random.choice(KINDS[kind])

    def _input_data(self, name, text):
        """The expression that makes an input's memory."""
        return text

    def _vary(self, line):
        """The form in which a statement enters the program."""
        return line

    def _add_input(self, name):
        choose = self.random.choice
        if self.names and self.random.random() < 0.12:
            self.setup.append(f"{name} = {self.names[0]}{choose(('', '[...]', '[None]', '.flatten()[1:]'))}")
            self.names.append(name)
            return
        dims = choose(("", "c", "bc", "bc", "bc", "bc", "b1", "cc", "abc", "abc", "a1c", "2ab3"))
        dims = "bc" if dims == "abc" and self.sizes[0] * self.sizes[1] * self.sizes[2] > 20000 else dims
        dtype = choose(FLOATS if self.random.random() < 0.75 else INTEGERS)
        sizes, view = list(dims), ""
        arrangement = choose(("dense", "dense", "dense", "turned", "gaps", "offset", "expanded")) if dims else "dense"
        if arrangement == "turned":
            sizes, view = sizes[:1] + sizes[2:] + sizes[1:2], ".movedim(-1, 1)"
            sizes, view = (list(dims[::-1]), ".t()") if len(dims) < 3 else (sizes, view)
        elif arrangement == "gaps":
            sizes[-1], view = f"2 * {sizes[-1]}", "[..., ::2]"
        elif arrangement == "offset":
            sizes[0], view = f"{sizes[0]} + 1", "[1:]"
        elif arrangement == "expanded":
            sizes[0], view = "1", f".expand({', '.join(dims)})"
        options = ", True" if self.special and dtype in FLOATS else ""
        data = f"data({self.random.randrange(999)}, [{', '.join(sizes)}], torch.{dtype}{options})"
        line = f"{name}_base = {self._input_data(name, data)}"
        if self.differentiable and dtype in FLOATS and self.random.random() < 0.8:
            line += f".requires_grad_({name!r} not in inference)"
            view = choose(("", "", ".clone()")) + view
        self.setup += [line, f"{name} = {name}_base{view}"]
        self.names.append(name)

    def _replay(self):
        self.scope = dict(zip("abc", self.sizes), DEVICE=self.device, inference=())
        exec("\n".join([PRELUDE, *self.setup, *self.body]), self.scope)

    def _memory(self, name):
        return self.scope[name].untyped_storage()._cdata

    def _aliases(self, name):
        return {other for other in self.names if self._memory(other) == self._memory(name)}

    def _variable(self, among):
        return self.random.choices(among, weights=[1 + 2 * self.names.index(name) for name in among])[0]

    def _try_statement(self):
        kind, template = self._draw_template()
        fields = list(dict.fromkeys(field for _, field, _, _ in string.Formatter().parse(template) if field))
        variables = self._draw_variables([field for field in fields if field in list("xyzegw")])
        if variables is None:
            return
        subject = next(iter(variables.values()))
        if "uint8)" in template and self.scope[subject].is_floating_point():
            return  # The conversion of a negative float is undefined.
        if "[{e} > 0]" in template and self.scope[variables["e"]].dim() == 0:
            return  # PyTorch's indexing branches on a 0-d mask, which is a graph break.
        text = template.format(**variables, **self._draw_constants(self.scope[subject].dim()))
        writes = kind.endswith("write")
        name = None if writes or kind == "effect" else f"{'r' if kind == 'draw' else 'v'}{len(self.body)}"
        line = self._vary(f"{name} = {text}" if name else text)
        try:
            exec(line, self.scope)
            usable = not name or (self.scope[name].numel() <= 50000 and self.scope[name].dim() <= 5)
        except (RuntimeError, IndexError, TypeError, ValueError):
            usable = False
        if not usable:
            return self._replay() if writes else None
        self.body.append(line)
        if kind == "effect":
            return
        if name:
            self.names.append(name)
        changed = name or variables["w"]
        adds_up = kind == "sum" or "index_add" in template
        rounds = kind in ("rounded", "rounded_write", "draw") or (adds_up and self.scope[changed].is_floating_point())
        if rounds or self.inexact & set(variables.values()):
            self.inexact |= self._aliases(changed)

    def _draw_variables(self, fields):
        variables = {}
        for field in sorted(fields, key=lambda field: field != "w"):
            among = [name for name in self.names if field not in "eg" or name not in self.inexact]
            if field == "w":
                among = [name for name in among if not _may_overlap(self.scope[name])]
                among = [name for name in among if not any(alias[0] == "r" for alias in self._aliases(name))]
            elif "w" in variables:
                # What a write reads must not overlap its target, and must not be rounded on the way to an integer.
                target = variables["w"]
                among = [name for name in among if name not in self._aliases(target)]
                if not self.scope[target].is_floating_point():
                    among = [name for name in among if not self.scope[name].is_floating_point()]
            if not among:
                return None
            variables[field] = self._variable(among)
        return variables

    def _draw_constants(self, rank):
        choose, dims = self.random.choice, list(range(max(rank, 1)))
        self.random.shuffle(dims)
        return dict(
            d=dims[0],
            k=dims[-1],
            order=dims[:rank],
            n=choose((1, 2, 3)),
            s=choose((0, 1, 2, -1, 0.5, 1.0, -0.0, 3, True)),
            end=choose((0, -1, 1)),
            span=choose(("1:", ":-1", "::2", "1::3", "2:5", ":1", "-3:", ":")),
            keep=choose((True, False)),
            float=choose(FLOATS[5:]),
            signed=choose(("int64", "int32", "int8")),
            eight=choose(("e4m3fn", "e5m2")),
        )


def _may_overlap(tensor):
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride < reach:
            return True
        reach += stride * max(size - 1, 0)
    return False
