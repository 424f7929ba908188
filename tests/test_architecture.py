"""The shape of the source: which package imports which, no circles of imports, and no class name used twice.

It reads the files and imports none. An import inside a function or under TYPE_CHECKING counts, and so does a module's
name in a string. An import that must close a circle says why, in a comment with the word "circle" on or above its line.
"""

import ast
import collections
import functools
import graphlib
import importlib.util
import pathlib
import re

import pytest

SOURCE = pathlib.Path(__file__).parents[1] / "src"
BASE = {"core", "torch_private"}
MAY_IMPORT = {
    "torch_private": set(),
    "interpreter": set(),
    "float8": {"torch_private"},
    "core": {"torch_private"},
    "operators": BASE,
    "tracing": BASE | {"operators"},
    "capture": BASE | {"interpreter", "tracing"},
    "passes": BASE | {"operators"},
    "loops": BASE | {"operators"},
    "devices": set(),
    "devices.cpu": BASE | {"loops"},
    "devices.cuda": BASE | {"loops"},
    "artifact": BASE,
    "runtime": BASE | {"artifact"},
}
# Wiring and the public surface, which may import anything. "" is the top-level `firesteel`.
WIRING = {
    "",
    "__main__",
    "api",
    "cli",
    "debugging",
    "exporting",
    "frontend",
    "packaging",
    "pipeline",
    "reporting",
    "store",
}

Import = collections.namedtuple("Import", "importer line imported explained")


def modules_in(source):
    paths = {path.relative_to(source).with_suffix("").parts: path for path in sorted(source.rglob("*.py"))}
    return {".".join(parts).removesuffix(".__init__"): path for parts, path in paths.items()}


def package_of(module):
    parts = module.split(".")[1:]
    return ".".join(parts[: 2 if parts[:1] == ["devices"] else 1])


def names_in(tree, package):
    """Each line with a dotted name that it imports, or that it spells at the start of a string."""
    prose = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("getLogger"):
            prose.update(id(part) for part in ast.walk(node))
        elif isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{base}.{alias.name}") for alias in node.names if alias.name != "__version__")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in prose:
            found = re.findall(r"(?:^|\bfrom |\bimport )(firesteel\.[\w.]+)", node.value)
            yield from ((node.lineno, name) for name in found if name.split(".")[1] in {*MAY_IMPORT, *WIRING})


@functools.cache
def imports_in(source):
    modules, found = modules_in(source), set()
    for module, path in modules.items():
        text = path.read_text()
        lines = ["", *text.splitlines()]
        package = module if path.name == "__init__.py" else module.rpartition(".")[0]
        for line, name in names_in(ast.parse(text), package):
            while name and name not in modules:
                name = name.rpartition(".")[0]
            if name and name != module:
                explained = re.search(r"^\s*#.*circle", lines[line - 1]) or re.search(r"#.*circle", lines[line])
                found.add(Import(module, line, name, bool(explained)))
    return sorted(found)


def forbidden_imports(source, package):
    return [
        f"{found.importer}:{found.line} imports {found.imported}"
        for found in imports_in(source)
        if package_of(found.importer) == package and package_of(found.imported) not in {package, *MAY_IMPORT[package]}
    ]


def circles(source):
    """Circles of imports. Breaking one import in each leaves none."""
    graph, found = collections.defaultdict(list), []
    for each in imports_in(source):
        if not each.explained and each.imported not in graph[each.importer]:
            graph[each.importer].append(each.imported)
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
            return found
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            found.append(" -> ".join(module.removeprefix("firesteel.") for module in circle))
            graph[circle[-2]].remove(circle[-1])


def repeated_class_names(source):
    homes = collections.defaultdict(list)
    for module, path in modules_in(source).items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(module.removeprefix("firesteel."))
    return [f"{name}: {', '.join(modules)}" for name, modules in sorted(homes.items()) if len(modules) > 1]


def assert_none(findings):
    if findings:
        pytest.fail("\n".join(findings), pytrace=False)


def test_every_package_is_in_the_table():
    assert {package_of(module) for module in modules_in(SOURCE)} <= {*MAY_IMPORT, *WIRING}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_what_the_table_allows(package):
    assert_none(forbidden_imports(SOURCE, package))


def test_no_files_import_each_other_in_a_circle():
    assert_none(circles(SOURCE))


def test_no_class_name_is_used_twice():
    assert_none(repeated_class_names(SOURCE))


@pytest.mark.parametrize(
    "text",
    [
        "import firesteel.loops.fusion",
        "from firesteel.loops import fusion",
        "from ..loops.fusion import Group",
        "def late():\n    from firesteel.loops.fusion import Group",
        "if TYPE_CHECKING:\n    from firesteel.loops.fusion import Group",
        "found = import_module('firesteel.loops.fusion')",
    ],
)
def test_the_checks_see_each_kind_of_import(text, tmp_path):
    files = {
        "core/graph.py": f"{text}\nclass Group: ...",
        "loops/fusion.py": "import firesteel.core.graph\nclass Group: ...",
    }
    for name, content in files.items():
        (path := tmp_path / "firesteel" / name).parent.mkdir(parents=True)
        path.write_text(content)
    assert len(forbidden_imports(tmp_path, "core")) == 1 and not forbidden_imports(tmp_path, "loops")
    assert len(circles(tmp_path)) == 1
    assert repeated_class_names(tmp_path) == ["Group: core.graph, loops.fusion"]
