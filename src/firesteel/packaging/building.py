"""Compiles an exported program into a package."""

from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from firesteel import passes
from firesteel.artifact import archive, trees
from firesteel.artifact.graphs import write_graph
from firesteel.core.code import GraphCode
from firesteel.devices.cpu import targets
from firesteel.devices.cpu.backend import CpuDevice
from firesteel.loops.generation import generate
from firesteel.loops.scheduler import schedule_graph
from firesteel.packaging.entry import EntryWriter
from firesteel.runtime.driver import load_run
from firesteel.runtime.support import conform
from firesteel.torch_private.programs import guards_of, is_functional, saved_guards

_MUTATIONS = ("BUFFER_MUTATION", "PARAMETER_MUTATION", "USER_INPUT_MUTATION")
_SYMBOLIC = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


def build(program: ExportedProgram, path: str, target_name: str | None) -> None:
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"package takes the result of firesteel.export, and got a {type(program).__name__}")
    if target_name is not None and target_name not in targets.NAMED:
        raise ValueError(
            f"unknown target {target_name!r}; use None for this processor, or one of {list(targets.NAMED)}"
        )
    target = targets.host() if target_name is None else targets.for_this_system(target_name)
    in_tree, out_tree = trees.describe(program.call_spec.in_spec), trees.describe(program.call_spec.out_spec)
    leaves = [*trees.leaf_names(in_tree[2][0], "args"), *trees.leaf_names(in_tree[2][1], "kwargs")]
    names = iter(leaves)
    module, written = _functional_form(program)

    entry, arguments = EntryWriter(program.range_constraints), []
    weights: list[torch.Tensor] = []
    placeholders = list(module.graph.find_nodes(op="placeholder"))
    for spec, node in zip(program.graph_signature.input_specs, placeholders):
        value = node.meta["val"] if spec.kind is InputKind.USER_INPUT else _weight(program, spec, node)
        if spec.kind is not InputKind.USER_INPUT:
            arguments.append(f"weights[{len(weights)}]")
            weights.append(value)
            continue
        name = next(names)
        _require_plain(name, value)
        given, used = entry.add(name, value if isinstance(value, _SYMBOLIC) else spec.arg.value)
        if node in written:
            entry.written[given] = name
        if isinstance(value, _SYMBOLIC):
            arguments.append(used)
        else:
            _replace_by_constant(node, spec.arg.value)

    values = [node.meta["val"] for node in placeholders]
    conditions = [] if guards_of(values) else _saved_conditions(program, leaves)
    devices, file = {torch.device("cpu"): CpuDevice(target, load_run)}, archive.Writer()
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        code = generate(schedule_graph(passes.simplify(module), devices.get), devices.get)
    lines = entry.lines(guards_of(values), conditions, f"graph({', '.join(arguments)})")
    manifest = {
        "torch": torch.__version__,
        "target": {"name": target_name, "triple": target.triple, "features": sorted(target.features)},
        "default_dtype": file.value(torch.get_default_dtype()),
        "inputs": in_tree,
        "outputs": out_tree,
        "entry": [f"def entry({', '.join(entry.parameters)}):", *(f"    {line}" for line in lines)],
        "weights": file.value(weights),
        "graph": write_graph(file, code),
        "operators": sorted(_operators(code)),
    }
    file.save(path, manifest)


def _saved_conditions(program: ExportedProgram, leaves: list[str]) -> list[tuple[str, str]]:
    """A program from `torch.export.load` has its guards only as text, in which `L` holds the arguments by name."""
    guards = saved_guards(program)
    if not guards:
        return []
    names = program.module_call_graph[0].signature.forward_arg_names or []
    variables = {}
    for place, leaf in enumerate(leaves):
        kind, first, rest = leaf.replace("]", "[", 1).split("[", 2)
        variables[f"L[{kind!r}][{first}]{rest}"] = f"x{place}"  # for `*args` and `**kwargs`
        if kind == "kwargs" or int(first) < len(names):
            variables[f"L[{first if kind == 'kwargs' else repr(names[int(first)])}]{rest}"] = f"x{place}"
    conditions = []
    for guard in guards:
        text = guard
        for path, variable in variables.items():
            text = text.replace(path, variable)
        if "L[" in text:
            raise ValueError(f"the program assumes {guard}, which a package cannot check. Package it before saving it.")
        conditions.append((text, guard))
    return conditions


def _functional_form(program: ExportedProgram) -> tuple[fx.GraphModule, list[fx.Node]]:
    """A copy of the graph in the form that back ends take, and the placeholders that it writes."""
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, fx.GraphModule) else ():
            _require_functional(node)
    graph = fx.Graph()
    results = graph.graph_copy(program.graph, {})
    assert isinstance(results, tuple | list)
    signature, inputs = program.graph_signature, {}
    for spec, node in zip(signature.input_specs, graph.find_nodes(op="placeholder")):
        if spec.kind.name in ("TOKEN", "CUSTOM_OBJ"):
            raise ValueError(f"a package cannot hold {node.name}, which is an effect or an object of a C++ class")
        inputs[spec.kind is InputKind.USER_INPUT, spec.target or spec.arg.name] = node
    outputs, written = [], []
    for spec, result in zip(signature.output_specs, results):
        if spec.kind.name in _MUTATIONS:
            written.append(inputs[spec.kind is OutputKind.USER_INPUT_MUTATION, spec.target])
            graph.call_function(torch.ops.aten.copy_.default, (written[-1], result)).meta["val"] = written[-1].meta[
                "val"
            ]
        elif spec.kind is OutputKind.USER_OUTPUT:
            outputs.append(result)
        else:
            raise ValueError(f"a package cannot hold a program with an output of kind {spec.kind.name}")
    graph.output(tuple(outputs))
    return fx.GraphModule(program.graph_module, graph), written


def _require_functional(node: fx.Node) -> None:
    if node.op == "call_function" and not is_functional(node.target):
        raise ValueError(
            f"the program calls {node.target}, so it is not in functional form. Export it with firesteel.export, or "
            "pass program.run_decompositions({})."
        )


def _require_plain(name: str, value: Any) -> None:
    if isinstance(value, torch.Tensor) and (value.device.type != "cpu" or value.layout != torch.strided):
        raise ValueError(f"packages are for dense CPU tensors, but {name} is a {value.layout} tensor on {value.device}")


def _weight(program: ExportedProgram, spec: Any, node: fx.Node) -> torch.Tensor:
    """Saving and loading a program may change a tensor's strides from those that the graph has."""
    tensor = (program.state_dict if spec.target in program.state_dict else program.constants)[spec.target].detach()
    if type(tensor) is not torch.Tensor:
        raise ValueError(f"a package cannot hold {spec.target}, which is a {type(tensor).__name__}")
    _require_plain(spec.target, tensor)
    traced = node.meta["val"]
    if tensor.dtype != traced.dtype or tensor.shape != traced.shape:
        raise ValueError(f"{spec.target} has changed its dtype or size since the program was exported")
    return conform(tensor, tuple(traced.shape), traced.stride())


def _replace_by_constant(node: fx.Node, value: Any) -> None:
    for user in list(node.users):
        user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda arg: value if arg is node else arg)
    node.graph.erase_node(node)


def _operators(code: GraphCode) -> set[str]:
    return set(code.library_ops).union(*map(_operators, code.subgraphs))
