"""The stored form of a graph's code: JSON, beside an archive's object files and tensors."""

from firesteel.artifact.archive import Json, Reader, Writer
from firesteel.core import graphs
from firesteel.core.code import EntryPoint, GpuRun, GraphCode, LibraryCall, NativeLaunch, NativeRun


def write_graph(file: Writer, code: GraphCode) -> Json:
    """All of it but the text of its kernels, which only reports show."""
    return {
        "source": code.source.splitlines(),
        "constants": file.value(code.constants),
        "bound": code.bound,
        "messages": code.messages,
        "functions": [
            [call.name, file.value(call.options), call.routine and _write_item(file, call.routine)]
            for call in code.functions
        ],
        "runs": [_write_run(file, run) for run in code.runs],
        "subgraphs": [write_graph(file, subgraph) for subgraph in code.subgraphs],
        "kernels": [[kernel.name, kernel.operators] for kernel in code.kernels],
        "operators": code.library_ops,
        "prepare": code.prepare and write_graph(file, code.prepare),
        "frozen": code.frozen,
    }


def _write_run(file: Writer, run: NativeRun | GpuRun) -> Json:
    if isinstance(run, GpuRun):
        return {"gpu": file.value(tuple(run))}
    launches = [
        [_write_item(file, launch.routine), launch.args, [_write_item(file, item) for item in launch.table]]
        for launch in run.launches
    ]
    return {"release_gil": run.release_gil, "launches": launches, "checks": run.checks}


def _write_item(file: Writer, item: int | EntryPoint) -> Json:
    return item if isinstance(item, int) else [file.object_file(item.file), item.name]


def read_graph(file: Reader, stored: Json) -> GraphCode:
    return GraphCode(
        "\n".join(stored["source"]) + "\n",
        runs=[_read_run(file, run) for run in stored["runs"]],
        functions=[_read_call(file, call) for call in stored["functions"]],
        constants=file.value(stored["constants"]),
        bound=stored["bound"],
        messages=stored["messages"],
        subgraphs=[read_graph(file, subgraph) for subgraph in stored["subgraphs"]],
        kernels=[graphs.KernelInfo(name, tuple(operators), str) for name, operators in stored.get("kernels", ())],
        library_ops=stored.get("operators", ()),
        prepare=stored.get("prepare") and read_graph(file, stored["prepare"]),
        frozen=stored.get("frozen", ()),
    )


def _read_run(file: Reader, stored: Json) -> NativeRun | GpuRun:
    if "gpu" in stored:
        return GpuRun(*file.value(stored["gpu"]))
    launches = [
        NativeLaunch(_entry(file, *called), args, [n if isinstance(n, int) else _entry(file, *n) for n in table])
        for called, args, table in stored["launches"]
    ]
    return NativeRun(launches, stored["release_gil"], stored.get("checks", ()))


def _read_call(file: Reader, stored: Json) -> LibraryCall:
    if file.manifest["version"] == 1:  # It has the layouts of operands and results, and no code for "bernoulli".
        name, options, operands, ((_, sizes, *_),) = file.value(stored)
        return LibraryCall(name, (*options, sizes) if name == "bernoulli" else (len(operands) > 2,))
    name, options, routine = stored
    return LibraryCall(name, file.value(options), routine and _entry(file, *routine))


def _entry(file: Reader, number: int, name: str) -> EntryPoint:
    return file.object_files[number].routine(name)
