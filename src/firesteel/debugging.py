"""`backend="debug"`: finds the first operators whose compiled result differs from eager's, and writes a script.

PyTorch runs each captured graph, and its results are what the caller gets. Then a stretch of the graph's operators is
written out as a Python function, compiled, and run on PyTorch's values: first all of them, and after a difference ever
fewer, by bisection. So the script holds the very function that was seen to be wrong.
"""

import bisect
import functools
import operator
import pathlib
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

import firesteel  # A circle: this back end compiles with the public `compile`, as its scripts do.
from firesteel.core.graphs import CompiledGraph
from firesteel.core.nodes import has_effect
from firesteel.operators import lookup
from firesteel.runtime.eager import runnable

_IMPORTS = "from math import inf, nan\n\nimport torch\nfrom torch import device\n\nimport firesteel.float8\n"
_CHECK = """
inputs = torch.load(__file__.removesuffix("repro.py") + "inputs.pt")
got = firesteel.compile(forward, backend={backend!r}, dynamic={dynamic})(*inputs)[{index}].to({dtype})
want = forward(*inputs)[{index}].to({dtype})
torch.testing.assert_close(got, want, rtol=0, atol={tolerance!r}, equal_nan=True)
"""


class Difference(NamedTuple):
    function: Callable[..., Any]
    source: str
    inputs: list[object]
    output: int
    node: fx.Node
    tolerance: float


def compare_with_eager(module: fx.GraphModule) -> CompiledGraph:
    """The back end. It checks every call of the graph, until it has reported a difference."""
    dynamic = any(isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat) for node in module.graph.nodes)
    module = runnable(module)
    nodes = list(module.graph.nodes)
    end = next(node for node in nodes if node.op == "output" or node.target is torch.ops.aten.copy_.default)
    checked = [node for node in nodes[: nodes.index(end)] if _can_repeat(node)]

    @functools.cache
    def compiled(source: str, backend: str) -> Callable[..., Any]:
        exec(_IMPORTS + source, namespace := dict[str, Any]())
        return firesteel.compile(namespace["forward"], backend=backend, dynamic=dynamic)

    def run(*inputs: object) -> Sequence[object]:
        interpreter = fx.Interpreter(module)
        interpreter.args_iter = iter(inputs)
        for node in nodes:
            if node is end and checked and _search(checked, interpreter.env, compiled, dynamic):  # before any write
                checked.clear()
            interpreter.env[node] = interpreter.run_node(node)
        return interpreter.env[nodes[-1]]

    return CompiledGraph(run)


def _can_repeat(node: fx.Node) -> bool:
    """The results of other nodes, such as random, custom and control-flow operators, are taken from PyTorch's run."""
    if getattr(node.target, "namespace", None) not in ("aten", "prims", "firesteel"):
        return node.target is operator.getitem
    return not has_effect(node) and not lookup(node.target).uninitialised


def _search(
    nodes: list[fx.Node], values: Mapping[fx.Node, Any], compiled: Callable[[str, str], Any], dynamic: bool
) -> bool:
    def differs(stretch: list[fx.Node], backend: str = "native") -> Difference | None:
        return _difference(stretch, values, lambda source: compiled(source, backend))

    if not differs(nodes):
        return False
    nodes = nodes[: bisect.bisect(range(len(nodes)), False, key=lambda stop: bool(differs(nodes[:stop])))]
    nodes = nodes[bisect.bisect(range(len(nodes)), False, key=lambda start: not differs(nodes[start:])) - 1 :]
    backend = "aot_eager" if differs(nodes, "aot_eager") else "native"
    found = differs(nodes, backend) or differs(nodes)
    assert found is not None, "the compiled result changes from run to run"
    dtype = torch.float32 if values[found.node].itemsize == 1 else values[found.node].dtype
    check = _CHECK.format(backend=backend, dynamic=dynamic, index=found.output, dtype=dtype, tolerance=found.tolerance)
    folder = pathlib.Path(tempfile.mkdtemp(prefix="firesteel-repro-", dir="."))
    torch.save(found.inputs, folder / "inputs.pt")
    (folder / "repro.py").write_text(f"{_IMPORTS}\n\n{found.source}\n\n{check}", encoding="utf-8")
    kernels = [each.partition(":")[0] for each in firesteel.explain(found.function)(*found.inputs).kernels]
    stage = f"generated code ({', '.join(kernels)})" if backend == "native" else "a decomposition or another pass"
    operators = ", ".join(str(node.target) for node in nodes if node.target is not operator.getitem)
    file, line = found.node.meta.get("source") or ("<unknown>", 0)
    message = f"{file}:{line}: {operators} differs from eager, in {stage}. To repeat it: python {folder / 'repro.py'}"
    warnings.warn(f"firesteel: {message}", RuntimeWarning, 1)
    return True


def _difference(
    stretch: list[fx.Node], values: Mapping[fx.Node, Any], compiled: Callable[[str], Any]
) -> Difference | None:
    """The first wrong tensor, among those that the rest of the graph takes from these nodes."""
    inside, graph = set(stretch), fx.Graph()
    outputs = [node for node in stretch if torch.is_tensor(values[node]) and not inside.issuperset(node.users)]
    copies = {used: None for node in stretch for used in node.all_input_nodes if used not in inside}
    inputs = [values[node].detach() if torch.is_tensor(values[node]) else values[node] for node in copies]
    made = {node: graph.placeholder(f"input{index}") for index, node in enumerate(copies)}
    for node in stretch:
        made[node] = graph.node_copy(node, made.__getitem__)
    graph.output([made[node] for node in outputs])
    source = graph.python_code("self").src.strip().replace("(self, ", "(", 1).replace("(self)", "()", 1)
    # Rounding is that of the coarsest type on the way, and is measured against a tensor's largest finite value.
    floats = [values[node] for node in made if torch.is_tensor(values[node]) and values[node].is_floating_point()]
    share = max((torch.finfo(tensor.dtype).eps for tensor in floats), default=2**-23) ** 0.5
    for index, (node, got) in enumerate(zip(outputs, compiled(source)(*inputs))):
        inexact = values[node].is_floating_point() or values[node].is_complex()
        got, want = (t.to(torch.complex128 if inexact else t.dtype) for t in (got, values[node]))
        tolerance = 1e-6 + share * want.abs().nan_to_num(0, 0).max().item() if inexact and want.numel() else 0
        if not torch.allclose(got, want, rtol=0, atol=tolerance, equal_nan=True):
            return Difference(compiled(source), source, inputs, index, node, tolerance)
    return None
