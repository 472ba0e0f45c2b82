"""Each framework's private names stand in one module, and still do what its adapter expects.

After an upgrade of PyTorch or Paddle, a failure here names the entry that the release has changed.
"""

import ast
import collections
import functools
import importlib.metadata
import json
import re
from pathlib import Path

import pytest

from tests.support.processes import ROOT, run

PACKAGE = ROOT / "client/python/shardkeep"
INTERNALS = {name: PACKAGE / name / "_internals.py" for name in ("torch", "paddle")}
CASES = {name: ROOT / f"tests/support/internals/{name}_cases.py" for name in INTERNALS}
# These integrations extend a trainer's private methods, and so use its names throughout.
EXTENDED = {
    "hf": ["transformers/trainer.py", "accelerate/accelerator.py"],
    "lightning": ["lightning/pytorch", "torchmetrics/metric.py"],
}
STANDARD_LIBRARY = {"_exit", "_getframe", "_inheriting"}
# These are the ends of public names: of operators, of tensors, and of the keys of state dicts.
SUFFIXES = {"_deepcopy", "_fp32_master_0", "_fp32_master_0_", "_like", "_pow_acc"}


def parse(path):
    return ast.parse(path.read_text())


def public_names(path):
    names = []
    for node in parse(path).body:
        if isinstance(node, ast.FunctionDef):
            names.append(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            stored = (n for n in ast.walk(node) if isinstance(getattr(n, "ctx", None), ast.Store))
            names += [target.id for target in stored if isinstance(target, ast.Name)]
    return [name for name in names if not name.startswith("_")]


ENTRIES = {framework: public_names(path) for framework, path in INTERNALS.items()}


@functools.cache
def outcomes(framework):
    """Runs all of a framework's cases in one process. Returns their failures, and its stderr."""
    result = run("python", CASES[framework], *ENTRIES[framework])
    return dict(map(json.loads, re.findall("^result (.*)", result.stdout, re.M))), result.stderr


@pytest.mark.parametrize(
    ("framework", "entry"), [(name, entry) for name in ENTRIES for entry in ENTRIES[name]]
)
def test_an_entry_does_what_the_adapter_expects(framework, entry):
    failures, stderr = outcomes(framework)
    assert entry in failures, f"the process has ended before or in this case:\n{stderr}"
    if failures[entry]:
        pytest.fail(failures[entry], pytrace=False)


@pytest.mark.parametrize("framework", INTERNALS)
def test_every_entry_has_a_case_and_a_user(framework):
    assert not {*ENTRIES[framework]} - {*public_names(CASES[framework])}
    source = "".join(path.read_text() for path in (PACKAGE / framework).rglob("*.py"))
    assert not [entry for entry in ENTRIES[framework] if f"_internals.{entry}" not in source]


def private_names(tree):
    """Yields the private names in attributes, imports and strings, each with its node."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            names = [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
            names = [n for p in paths if not p.startswith("shardkeep") for n in p.split(".")]
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.:]+", str(node.value)):
            names = [] if "shardkeep" in str(node.value) else re.split("[.:]", str(node.value))
        else:
            names = []
        yield from ((name, node) for name in names if re.match("_[A-Za-z]", name))


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif is_on_self(node) and isinstance(node.ctx, ast.Store):
            yield node.attr


def is_on_self(node):
    return isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"


@pytest.mark.parametrize("framework", INTERNALS)
def test_each_private_name_stands_once(framework):
    names = collections.Counter(name for name, _ in private_names(parse(INTERNALS[framework])))
    # These are modules, which hold several entries each.
    assert {name for name, count in names.items() if count > 1} <= {
        "_C",
        "_dtensor_spec",
        "_dynamo",
        "_pytree",
    }


@functools.cache
def foreign_names():
    """Returns the private names that modules use and that are not ours, each with its place."""
    trees = {path: parse(path) for path in PACKAGE.rglob("*.py") if path not in INTERNALS.values()}
    own = (tree for path, tree in trees.items() if path.parent.name not in EXTENDED)
    ours = {name for tree in own for name in defined_names(tree)} | STANDARD_LIBRARY
    theirs = {name for path in INTERNALS.values() for name, _ in private_names(parse(path))}
    return [
        (path.relative_to(PACKAGE), node.lineno, name)
        for path, tree in trees.items()
        for name, node in private_names(tree)
        # Our own classes have some attributes with the same names as a framework's.
        if name not in ours - (set() if is_on_self(node) else theirs) and name not in SUFFIXES
    ]


def test_no_other_module_uses_a_private_name_of_a_framework():
    assert not [entry for entry in foreign_names() if entry[0].parent.name not in EXTENDED]


def names_in(library):
    package, _, part = library.partition("/")
    path = Path(importlib.metadata.distribution(package).locate_file(f"{package}/{part}"))
    files = path.rglob("*.py") if path.is_dir() else [path]
    return {name for file in files for name in re.findall(r"\b_\w+", file.read_text())}


def is_on_super(node):
    call = getattr(node, "value", None)
    return isinstance(call, ast.Call) and getattr(call.func, "id", None) == "super"


@pytest.mark.parametrize("integration", EXTENDED)
def test_a_trainer_still_has_the_private_names_that_its_integration_uses(integration):
    trees = [parse(path) for path in (PACKAGE / integration).glob("*.py")]
    overridden = {name for t in trees for name, node in private_names(t) if is_on_super(node)}
    ours = {name for tree in trees for name in defined_names(tree)} - overridden
    used = {name for path, _, name in foreign_names() if path.parent.name == integration}
    assert used - ours
    assert not (used | overridden).difference(ours, *map(names_in, EXTENDED[integration]))
