"""Compiles an exported program into a package."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from firesteel import passes
from firesteel.artifact import archive, trees
from firesteel.artifact.graphs import write_graph
from firesteel.core.code import GraphCode
from firesteel.devices.cpu import targets
from firesteel.devices.cpu.backend import CpuDevice
from firesteel.loops.generation import generate
from firesteel.loops.scheduler import schedule_graph
from firesteel.packaging.entry import EntryWriter
from firesteel.packaging.lowering import Source, lower, sizes_that_may_be_one
from firesteel.runtime.driver import load_run
from firesteel.runtime.support import conform
from firesteel.torch_private.programs import guards_of, saved_guards

_MUTATIONS = ("BUFFER_MUTATION", "PARAMETER_MUTATION", "USER_INPUT_MUTATION")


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
    source = _source(program, leaves)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        ones = sizes_that_may_be_one(source)
        lowered = lower(source, ones)

    entry, arguments = EntryWriter(program.range_constraints, ones), [symbol.name for symbol in lowered.symbols]
    weights: list[torch.Tensor] = []
    places: dict[int, int] = {}  # of the weights that the program leaves as they are, by their place in `arguments`
    for place, (spec, value) in enumerate(zip(program.graph_signature.input_specs, source.values)):
        if spec.kind is not InputKind.USER_INPUT:
            if place not in lowered.written:
                places[len(arguments)] = len(weights)
            arguments.append(f"weights[{len(weights)}]")
            weights.append(_weight(program, spec, value))
            continue
        given, used = entry.add(name := next(names), value)
        if place in lowered.written:
            entry.written[given] = name
        if isinstance(value, torch.Tensor):
            arguments.append(used)

    conditions = [] if guards_of(source.values) else _saved_conditions(program, leaves)
    devices, file = {torch.device("cpu"): CpuDevice(target, load_run)}, archive.Writer()
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        schedule = schedule_graph(passes.freeze(passes.simplify(lowered.module), places), devices.get)
        code = generate(schedule, devices.get)
    if code.prepare:
        arguments.append(f"*weights[{len(weights)}:]")
    spent = [places[place] for place in code.frozen if not schedule.input_bytes[place]]
    lines = entry.lines([*guards_of(source.values), *lowered.guards()], conditions, f"graph({', '.join(arguments)})")
    manifest = {
        "torch": torch.__version__,
        "target": {"name": target_name, "triple": target.triple, "features": sorted(target.features)},
        "default_dtype": file.value(torch.get_default_dtype()),
        "inputs": in_tree,
        "outputs": out_tree,
        "entry": [f"def entry({', '.join(entry.parameters)}):", *(f"    {line}" for line in lines)],
        "weights": file.value(weights),
        "frozen": [places[place] for place in code.frozen],
        "spent": [number for number in spent if weights[number].numel()],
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


def _source(program: ExportedProgram, leaves: list[str]) -> Source:
    signature, names = program.graph_signature, iter(leaves)
    values, places = [], {}
    for place, (spec, node) in enumerate(zip(signature.input_specs, program.graph.find_nodes(op="placeholder"))):
        if spec.kind.name in ("TOKEN", "CUSTOM_OBJ"):
            raise ValueError(f"a package cannot hold {node.name}, which is an effect or an object of a C++ class")
        is_argument, value = spec.kind is InputKind.USER_INPUT, node.meta.get("val")
        _require_plain(next(names) if is_argument else str(spec.target), value)
        values.append(spec.arg.value if isinstance(spec.arg, ConstantArgument) else value)
        places[is_argument, spec.target or spec.arg.name] = place
    writes = {}
    for position, output in enumerate(signature.output_specs):
        if output.kind.name in _MUTATIONS:
            writes[position] = places[output.kind is OutputKind.USER_INPUT_MUTATION, output.target or ""]
        elif output.kind is not OutputKind.USER_OUTPUT:
            raise ValueError(f"a package cannot hold a program with an output of kind {output.kind.name}")
    return Source(program.graph_module, values, writes, program.range_constraints)


def _require_plain(name: str, value: Any) -> None:
    if isinstance(value, torch.Tensor) and (value.device.type != "cpu" or value.layout != torch.strided):
        raise ValueError(f"packages are for dense CPU tensors, but {name} is a {value.layout} tensor on {value.device}")


def _weight(program: ExportedProgram, spec: Any, traced: torch.Tensor) -> torch.Tensor:
    """Saving and loading a program may change a tensor's strides from those that the graph has."""
    tensor = (program.state_dict if spec.target in program.state_dict else program.constants)[spec.target].detach()
    if type(tensor) is not torch.Tensor:
        raise ValueError(f"a package cannot hold {spec.target}, which is a {type(tensor).__name__}")
    _require_plain(spec.target, tensor)
    if tensor.dtype != traced.dtype or tensor.shape != traced.shape:
        raise ValueError(f"{spec.target} has changed its dtype or size since the program was exported")
    return conform(tensor, tuple(traced.shape), traced.stride())


def _operators(code: GraphCode) -> set[str]:
    return set(code.library_ops).union(*map(_operators, filter(None, [*code.subgraphs, code.prepare])))
