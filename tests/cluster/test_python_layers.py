"""Imports in the Python package run one way. These tests read its source and import nothing."""

import ast
import functools
import graphlib
from pathlib import Path

import pytest

pytestmark = pytest.mark.quick

PACKAGE = Path(__file__).resolve().parents[2] / "client/python/shardkeep"
FRAMEWORKS = {"accelerate", "lightning", "paddle", "torch", "transformers"}

# The subpackages of the PyTorch adapter, each with the others that it may import.
TORCH = {
    "_runtime": [],
    "_files": ["_runtime"],
    "_meshes": ["_runtime"],
    "_stage3": ["_runtime"],
    "_gradients": ["_runtime", "_meshes"],
    "_optimizers": ["_gradients"],
    "_spec": ["_runtime", "_meshes", "_stage3", "_gradients", "_optimizers"],
    "_weights": ["_runtime", "_files", "_meshes", "_stage3", "_gradients", "_spec"],
    "_state": ["_runtime", "_meshes", "_stage3", "_optimizers", "_spec"],
}
NEUTRAL = ["shardkeep", "shardkeep.core", "shardkeep.core.options", "shardkeep.core.tracking"]
# A module belongs to the layer with the longest name that contains it.
MAY_IMPORT = {
    "shardkeep": [],
    "shardkeep.core.options": ["shardkeep"],
    "shardkeep.core.tracking": ["shardkeep", "shardkeep.core.options"],
    "shardkeep.core": NEUTRAL,
    "shardkeep.paddle": NEUTRAL,
    "shardkeep.torch._internals": NEUTRAL,
    **{
        f"shardkeep.torch.{name}": NEUTRAL + [f"shardkeep.torch.{n}" for n in ("_internals", *used)]
        for name, used in TORCH.items()
    },
    "shardkeep.torch": NEUTRAL + [f"shardkeep.torch.{n}" for n in ("_internals", *TORCH)],
}
ADAPTER = ["shardkeep.torch", *MAY_IMPORT["shardkeep.torch"]]
MAY_IMPORT["shardkeep.torch._frameworks"] = ADAPTER
for integration in ("shardkeep.hf", "shardkeep.lightning"):
    MAY_IMPORT[integration] = [*ADAPTER, "shardkeep.torch._frameworks"]


def name_of(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


MODULES = {name_of(path): path for path in PACKAGE.rglob("*.py")}


def layer_of(module):
    return max((name for name in MAY_IMPORT if f"{module}.".startswith(f"{name}.")), key=len)


@functools.cache
def imports_of(module):
    """Returns all that a module imports, also inside functions and under TYPE_CHECKING."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                found.add(name if name in (*MODULES, "shardkeep._native") else node.module)
    return found


def test_there_is_no_import_cycle():
    graph = {module: imports_of(module) & MODULES.keys() for module in MODULES}
    graphlib.TopologicalSorter(graph).prepare()  # Its error lists the cycle.


def test_every_subpackage_is_a_layer_and_says_what_it_is_for():
    for folder in {path.parent for path in MODULES.values()}:
        assert name_of(folder) in MAY_IMPORT
        assert ast.get_docstring(ast.parse((folder / "__init__.py").read_text())), folder


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(layer):
    modules = [module for module in MODULES if layer_of(module) == layer]
    strays = [
        (module, imported)
        for module in modules
        for imported in imports_of(module) & MODULES.keys()
        if layer_of(imported) not in (layer, *MAY_IMPORT[layer])
    ]
    assert modules
    assert not strays


def test_only_an_adapter_imports_its_framework():
    allowed = {
        "torch": {"torch", "transformers"},  # It has the renaming of its own models' tensors.
        "paddle": {"paddle"},
        "hf": {"accelerate", "torch", "transformers"},
        "lightning": {"lightning", "torch"},
    }
    for module in MODULES:
        used = {name.partition(".")[0] for name in imports_of(module)} & FRAMEWORKS
        assert used <= allowed.get(f"{module}.".split(".")[1], set()), module
