"""Imports follow the layers of docs/architecture.md, form no cycle, and change no global state."""

import ast
import graphlib
import subprocess
import sys

from conftest import ROOT

# From the lowest layer to the highest. Layer 1 is every other module: acbvae_kit/*.py and dsprites_env.py.
LAYERS = ["", "env", "envs nn", "data", "acbvae", "evaluation rendering", "training report steering", "SCRIPTS"]
SCRIPTS = {"train", "traverse", "govern", "compare"}
PATHS = [*ROOT.glob("*.py"), *ROOT.glob("acbvae_kit/**/[a-z]*.py")]
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in PATHS}


def list_imports(module):
    """Return the project's modules that `module` imports anywhere, including inside functions."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names & MODULES.keys()


def get_package_and_layer(module):
    package = "SCRIPTS" if module in SCRIPTS else module.removeprefix("acbvae_kit.").split(".")[0]
    return next(((package, layer) for layer, names in enumerate(LAYERS) if package in names.split()), ("", 0))


def test_imports_point_to_a_lower_layer_or_stay_within_a_package():
    pairs = [(module, imported) for module in MODULES for imported in list_imports(module)]
    assert len(pairs) > 100
    for module, imported in pairs:
        (package, layer), (imported_package, imported_layer) = map(get_package_and_layer, (module, imported))
        assert imported_layer < layer or imported_package == package, f"{module} imports {imported}"


def test_imports_have_no_cycle():
    order = graphlib.TopologicalSorter({module: list_imports(module) for module in MODULES}).static_order()
    assert set(order) == MODULES.keys()


def test_package_files_hold_only_a_docstring():
    for path in ROOT.glob("acbvae_kit/**/__init__.py"):
        assert [type(node) for node in ast.parse(path.read_text(encoding="utf-8")).body] == [ast.Expr], path


def test_importing_the_kit_changes_no_global_state():
    code = (
        "import sys, gymnasium, matplotlib\n"
        "count = len(gymnasium.registry)\n"
        "for module in sys.argv[1:]: __import__(module)\n"
        "print(matplotlib.rcParams['axes.spines.top'], count == len(gymnasium.registry))"
    )
    kit = [module for module in MODULES if module.startswith("acbvae_kit")]
    assert subprocess.check_output([sys.executable, "-c", code, *kit], cwd=ROOT, text=True).strip() == "True True"
