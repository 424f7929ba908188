"""Only `torch_private` uses PyTorch's private names. Operators, and names matched as text, do not count."""

import ast
import pathlib
import re

import pytest

SOURCE = pathlib.Path(__file__).parents[2] / "src" / "firesteel"
OF_PYTHON = re.compile(r"^(sys|functools|_thread|_collections)\.|\._(replace|asdict|fields|make|at_fork_reinit)$")
OPERATOR = re.compile(r"^(torch\.ops|aten|prims)\.")
SYMBOLIC_NODE = re.compile(r"\.node\.(expr|hint|pytype|shape_env)$")
PRIVATE_PATH = re.compile(r"^torch\b.*\.(_[^_]|experimental\b)")


def defined_names(nodes):
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    definitions = [node for node in nodes if isinstance(node, (ast.FunctionDef, ast.ClassDef))]
    return {getattr(node, "attr", getattr(node, "id", "")) for node in stored} | {node.name for node in definitions}


def private_names(nodes, ours):
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from filter(PRIVATE_PATH.search, (prefix + alias.name for alias in node.names))
        elif isinstance(node, ast.Attribute) and (node.attr[0] == "_" or isinstance(node.value, ast.Attribute)):
            text = ast.unparse(node)
            foreign = re.match("_[^_]", node.attr) and node.attr not in ours and not OF_PYTHON.search(text)
            if not OPERATOR.search(text) and (foreign or PRIVATE_PATH.search(text) or SYMBOLIC_NODE.search(text)):
                yield text


def test_no_other_package_uses_a_private_name_of_pytorch():
    files = {path: list(ast.walk(ast.parse(path.read_text()))) for path in SOURCE.rglob("*.py")}
    ours = set().union(*map(defined_names, files.values()))
    others = {path: nodes for path, nodes in files.items() if path.parent.name != "torch_private"}
    assert [f"{path.name}: {name}" for path, nodes in others.items() for name in private_names(nodes, ours)] == []


@pytest.mark.parametrize(
    "text", ["torch._check(x)", "x._is_view()", "n.node.expr", "import torch._C", "from torch.utils import _pytree"]
)
def test_the_check_sees_each_kind_of_use(text):
    assert list(private_names(ast.walk(ast.parse(text)), ours={"_check"}))
