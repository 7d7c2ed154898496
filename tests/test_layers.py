"""A folder imports only from those below it, and leaves other folders' underscore names alone."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "wdsgen"
LAYERS = [
    ["runtime"],
    ["storage"],
    ["codecs"],
    ["format"],
    ["plan"],
    ["read", "write"],
    ["jobs", "inputs"],
    ["stages", "sources"],
    ["loader", "conversion"],
    ["editing"],
    ["recipes", "preview", "encoding", "exporting"],
    ["integrations"],
    ["inspecting"],
    ["browser"],
    ["cli"],
    ["__init__", "__main__"],
]
HEIGHTS = {folder: height for height, folders in enumerate(LAYERS) for folder in folders}
OF_LIBRARIES = {"_replace", "_asdict", "_fields", "_field_defaults", "_make", "_strip_protocol"}
"""The interfaces of named tuples and of fsspec."""


def nodes():
    """Every node of the package's syntax, with its folder and its place."""
    for path in sorted(PACKAGE.rglob("*.py")):
        name = path.relative_to(PACKAGE)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            yield name.parts[0].removesuffix(".py"), f"{name}:{getattr(node, 'lineno', 0)}", node


def imports(node):
    """The dotted names that it takes from the package, each as a list without "wdsgen"."""
    if not isinstance(node, ast.Import | ast.ImportFrom):
        return []
    assert not getattr(node, "level", 0), "imports are absolute"
    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
    names = [(prefix + alias.name).split(".") for alias in node.names]
    return [name[1:] for name in names if name[0] == "wdsgen" and name[1:] != ["__version__"]]


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in OF_LIBRARIES


def test_a_folder_imports_only_from_those_below_it():
    found = [(folder, place, name) for folder, place, node in nodes() for name in imports(node)]
    assert len(found) > 100
    # The public names, such as wdsgen.Loader, are for the code at the top.
    heights = defaultdict(lambda: HEIGHTS["editing"], HEIGHTS)
    upward = [
        f"{place} imports {'.'.join(name) or 'wdsgen'}"
        for folder, place, name in found
        if name[:1] != [folder] and heights[name[0] if name else ""] >= HEIGHTS[folder]
    ]
    assert not upward


def test_no_folder_uses_the_underscore_names_of_another():
    owners, uses, faults = defaultdict(set), [], []
    for folder, place, node in nodes():
        faults += [place for name in imports(node) if name[:1] != [folder] and any(map(is_private, name))]
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            owners[node.name].add(folder)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            owners[node.id].add(folder)
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
            if is_own and isinstance(node.ctx, ast.Store):
                owners[node.attr].add(folder)
            else:
                uses.append((folder, place, node.attr))
    assert len(uses) > 100
    # A name that no folder defines is another library's.
    faults += [
        f"{place} {name}" for folder, place, name in uses if owners[name] and folder not in owners[name]
    ]
    assert not faults


def test_the_package_never_reads_the_call_stack():
    names = {
        "_getframe",
        "currentframe",
        "f_back",
        "f_locals",
        "getouterframes",
        "walk_stack",
        "extract_stack",
    }
    found = [
        place
        for _, place, node in nodes()
        if isinstance(node, ast.Attribute) and (node.attr in names or ast.unparse(node) == "inspect.stack")
    ]
    assert not found


def test_no_modules_import_each_other_in_a_circle():
    """Imports within functions and for type checkers count too."""
    modules = {".".join(path.relative_to(PACKAGE).with_suffix("").parts) for path in PACKAGE.rglob("*.py")}
    graph = defaultdict(set)
    for _, place, node in nodes():
        own = place.partition(".py:")[0].replace("/", ".")
        for name in imports(node):
            graph[own] |= modules & {".".join(name), ".".join(name[:-1])}
    assert sum(map(len, graph.values())) > 1000
    TopologicalSorter(graph).prepare()
