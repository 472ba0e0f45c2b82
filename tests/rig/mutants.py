"""Finds the adapter's statements that order streams, and runs it without one of them."""

import ast
import contextlib
import functools
import importlib
import types
from pathlib import Path

import shardkeep.torch

_ADAPTER = Path(shardkeep.torch.__file__).parent
_ORDERING = {
    "wait_for_current",
    "follow_weights",
    "share_with_current",
    "record_stream",
    "wait_event",
    "wait_stream",
}


def _called(node):
    call = node.value if isinstance(node, ast.Expr) else None
    return getattr(call.func, "attr", None) if isinstance(call, ast.Call) else None


def _statements(tree):
    """Yields each ordering statement, with a name made of its class, method and callee."""
    for kind in (node for node in tree.body if isinstance(node, ast.ClassDef)):
        for method in (node for node in kind.body if isinstance(node, ast.FunctionDef)):
            for node in ast.walk(method):
                if _called(node) in _ORDERING:
                    yield f"{kind.name}.{method.name}.{_called(node)}", node


def _sources():
    for path in sorted(_ADAPTER.rglob("*.py")):
        yield path, ast.parse(path.read_text())


def ordering_statements():
    names = []
    for path, tree in _sources():
        found = [name for name, _ in _statements(tree)]
        everywhere = [node for node in ast.walk(tree) if _called(node) in _ORDERING]
        assert len(found) == len(everywhere), f"{path} orders streams outside a method"
        names += found
    return names


def _code_named(code, name):
    return next(c for c in code.co_consts if isinstance(c, types.CodeType) and c.co_name == name)


@contextlib.contextmanager
def without(wanted):
    path, tree, statement = next(
        (path, tree, node)
        for path, tree in _sources()
        for name, node in _statements(tree)
        if name == wanted
    )
    statement.value = ast.copy_location(ast.Constant(None), statement.value)
    names = wanted.split(".")[:2]
    parts = path.relative_to(_ADAPTER).with_suffix("").parts
    module = importlib.import_module(".".join(["shardkeep.torch", *parts]))
    method = functools.reduce(getattr, names, module)
    original = method.__code__
    method.__code__ = functools.reduce(_code_named, names, compile(tree, path, "exec"))
    try:
        yield
    finally:
        method.__code__ = original
