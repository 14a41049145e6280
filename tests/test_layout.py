import ast
import graphlib
import re
from pathlib import Path

import whiteout_jax

ORDER = [
    "aliases",
    "data",
    "programs",
    "noise",
    "nn",
    "theory",
    "train",
    "tuning",
    "study",
    "report",
    "estimators",
    "cli",
]


def test_imports_run_one_way():
    package = Path(whiteout_jax.__file__).parent
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        own = ORDER.index(path.relative_to(package).parts[0].removesuffix(".py"))
        source = path.read_text()
        imported = re.findall(r"^ *from whiteout_jax\.(\w+)", source, re.MULTILINE)
        assert all(ORDER.index(name) <= own for name in imported), path


def test_no_module_imports_itself_through_others():
    package = Path(whiteout_jax.__file__).parent
    trees = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts): ast.parse(
            path.read_text()
        )
        for path in package.rglob("*.py")
    }
    graph = {name: set() for name in trees}
    for name, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                imported = {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
                graph[name] |= imported & set(trees)
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(trees)
