"""The end of a graph: new values for its inputs, and the statement that returns its outputs."""

from collections import Counter
from collections.abc import Container, Sequence

from torch import fx

from firesteel.core.emitter import tuple_text
from firesteel.core.loop_body.tensors import View
from firesteel.core.nodes import node_argument
from firesteel.loops.calls import Statement
from firesteel.loops.state import GraphState
from firesteel.operators.movement import paste
from firesteel.operators.site import Site


def finish(state: GraphState, output: fx.Node, writes: Sequence[fx.Node], private: Container[int]) -> None:
    """`writes` are the `copy_` nodes, and `private` the positions of outputs that no user sees."""
    results = list(output.args[0]) if isinstance(output.args[0], list | tuple) else [output.args[0]]
    repeats = Counter(node for node in results if isinstance(node, fx.Node))
    views = {
        node: view if view.buffer in state.grown else state.as_in_eager(view, node.meta["val"])
        for node in repeats
        if isinstance(view := state.values.get(node), View)
    }
    uses = Counter(view.buffer for view in views.values())
    lines = []
    for node, view in views.items():
        text = _output_text(state, view, uses[view.buffer] > 1 or view.buffer in state.shared)
        if repeats[node] > 1 and not text.isidentifier():
            lines.append(f"{(name := next(state.names))} = {text}")
            text = name
        state.variables[node] = text
    lines.append(f"return {tuple_text([state.text(node, []) for node in results])}")
    public = [node for place, node in enumerate(results) if place not in private and isinstance(node, fx.Node)]
    state.escaping = {views[node].buffer for node in public if node in views} | state.aliased
    _write_inputs(state, writes)
    state.items.append(Statement(lines, [*uses, *state.verdicts]))


def _output_text(state: GraphState, view: View, shared: bool) -> str:
    """Tensors that share memory are made as autograd's views, so that they share a version counter too."""
    name = view.buffer.name
    if view.is_whole and view.strides == view.buffer.strides:
        return name
    state.viewed.add(view.buffer)
    if shared:
        return f"{name}.as_strided({view.sizes}, {view.strides}, {name}.storage_offset() + {view.offset})"
    return f"reinterpret({name}, {view.sizes}, {view.strides}, {view.offset})"


def _write_inputs(state: GraphState, writes: Sequence[fx.Node]) -> None:
    """Each new value gets a buffer first, so that none sees another's write. Fusion removes the copy where it can."""
    staged = []
    for node in writes:
        destination, source = state.values[node_argument(node)], state.values[node_argument(node, 1)]
        if source.buffer.opaque:
            source = state.python(
                f"{state.view_text(source)}.clone()", node_argument(node, 1).meta["val"], [source.buffer]
            )
        elif source.buffer.external:
            source = state.copy(source)
        staged.append((destination, source))
    if any(destination.buffer in state.aliased for destination, _ in staged):
        # Fusion cannot tell who reads such an input, so all other work is finished first.
        state.add_statement(Statement([], [source.buffer for _, source in staged], barrier=True))
    last = Statement([])
    for destination, source in staged:
        if destination.buffer.opaque or source.buffer.opaque or destination.buffer.device != source.buffer.device:
            last.lines.append(f"{state.view_text(destination)}.copy_({state.view_text(source)})")
            last.reads += [destination.buffer, source.buffer]
        else:
            site = Site("aten.copy_.default", destination.buffer.device, (), state.names)
            paste(site, destination, source)
            state.updates += site.loops
    state.items += state.updates
    if last.lines:
        state.items.append(last)
