"""Imports point down, and the settings have one table."""

import ast
import graphlib
import inspect

import pytest

from gpu_krls import KRLS, Forecaster, KRLSBatch
from gpu_krls.training.setting_table import ENGINE_SETTINGS, READING, SETTINGS
from tests.support import ROOT

# Each may import only those after it.
LAYERS = (
    "__main__ cli paper fixed_point report datasets diagnostics selection models tuning "
    "preprocessing training data "
    "storage reference engines atomic interruption progress text errors"
)
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "gpu_krls").rglob("*.py")
}
del MODULES["gpu_krls"]  # It only hands on the public names.


def imports(module):
    """Also those inside functions."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            found |= {name if name in MODULES else node.module for name in names}
            public = {alias.name for alias in node.names if node.module == "gpu_krls"}
            assert public <= {"__version__", *LAYERS.split()}, f"{module} imports {public}"
    return found & MODULES.keys()


def test_imports_point_down_and_make_no_cycle():
    graph, rank = {module: imports(module) for module in MODULES}, LAYERS.split().index
    upward = [
        (module, other)
        for module, others in graph.items()
        for other in others
        if rank(other.split(".")[1]) < rank(module.split(".")[1])
    ]
    assert upward == []
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


@pytest.mark.parametrize("kind", [KRLSBatch, KRLS, Forecaster])
def test_every_model_takes_the_tables_settings(kind):
    wanted = {*SETTINGS, *READING} if kind is Forecaster else set(ENGINE_SETTINGS)
    assert wanted <= inspect.signature(kind).parameters.keys()
