"""The package's imports run one way."""

import ast
import graphlib

from support import ROOT

PACKAGE = ROOT / "jaxcl"


def imports_of(file):
    """Those for type checkers alone do not run."""
    pending = [ast.parse(file.read_text("utf-8"))]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxcl"):
            for name in node.names:
                path = ROOT.joinpath(*node.module.split("."))
                options = (
                    path / f"{name.name}.py",
                    path / name.name / "__init__.py",
                    path.with_suffix(".py"),
                )
                yield next((each for each in options if each.exists()), path / "__init__.py")
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            pending += ast.iter_child_nodes(node)


def test_no_import_runs_in_a_circle_among_modules_or_among_folders():
    modules = {file: set(imports_of(file)) for file in PACKAGE.rglob("*.py")}
    folders = {}
    for file, used in modules.items():
        own, *others = (each.relative_to(PACKAGE).parts[0] for each in (file, *used))
        folders.setdefault(own, set()).update(set(others) - {own})
    assert "streams" in folders["engine"] and "engine" not in folders["learners"]
    for graph in (modules, folders):
        graphlib.TopologicalSorter(graph).prepare()
