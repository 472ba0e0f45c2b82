"""Writes the manual's reference from the source. Run it to bring docs/metrics.md up to date."""

import importlib
import inspect
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
METRICS = ROOT / "docs/metrics.md"
MODULES = ("shardkeep.torch", "shardkeep.hf", "shardkeep.lightning", "shardkeep.paddle")
PROGRAMS = ("shardkeep", "shardkeep-coordinator", "shardkeep-worker")
# A metric's name, then perhaps its type, and then its help text in one or more pieces.
_METRIC = re.compile(r'(?:Begin|counter)\(\s*"(\w+)",[^"]*((?:"[^"]*"\s*)+)')


def metrics() -> str:
    """Returns the page, with each of its marked tables made anew."""

    def table(marker: re.Match[str]) -> str:
        lines = [f"<!-- from {marker[1]} -->", "", "| Name | Meaning |", "|---|---|"]
        for name, pieces in sorted(_METRIC.findall((ROOT / marker[1]).read_text())):
            lines.append(f"| `{name}` | " + "".join(re.findall('"([^"]*)"', pieces)) + " |")
        return "\n".join([*lines, "", "<!-- end -->"])

    return re.sub(r"<!-- from (\S+) -->.*?<!-- end -->", table, METRICS.read_text(), flags=re.S)


def _help_of(*words: str) -> Iterator[str]:
    command = [str(Path(sys.executable).with_name(words[0])), *words[1:], "--help"]
    text = subprocess.check_output(command, text=True, timeout=60)
    yield f"## {' '.join(words)}\n\n```text\n{text.strip()}\n```\n"
    for name in re.findall(r"^  (\w+)", text.partition("Subcommands:")[2], re.M):
        yield from _help_of(*words, name)


def commands() -> str:
    return "\n".join(["# Commands\n", *(part for name in PROGRAMS for part in _help_of(name))])


def _is_ours(item: Any) -> bool:
    return str(getattr(item, "__module__", "")).startswith("shardkeep")


def _entry(name: str, item: Any, heading: str) -> str:
    """Returns the item's signature without its annotations, and its docstring."""
    call = ""
    if callable(item) and not (inspect.isclass(item) and issubclass(item, Exception)):
        parameters = inspect.signature(item).parameters.values()
        plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
        call = f"```python\n{name}{inspect.Signature(plain)}\n```\n\n"
    text = inspect.getdoc(item) or ""
    text = re.sub(r"^(Args|Attributes|Raises|Returns):$", r"**\1**\n", text, flags=re.M)
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.M)
    return f"{heading} {name}\n\n{call}{text}\n"


def _members(kind: type[Any]) -> Iterator[tuple[str, Any]]:
    """Yields those that Shardkeep documents, and that no framework's base class has."""
    foreign = [base for base in kind.__mro__ if not _is_ours(base)]
    for name, member in inspect.getmembers(kind):
        is_public = not name.startswith("_") and not any(hasattr(base, name) for base in foreign)
        if is_public and _is_ours(getattr(member, "fget", member)) and member.__doc__:
            yield name, member


def python() -> str:
    parts = ["# Python\n"]
    described: set[int] = set()
    for module in map(importlib.import_module, MODULES):
        parts.append(f"## {module.__name__}\n")
        items = {name: getattr(module, name) for name in module.__all__}
        if shared := [f"`{name}`" for name, item in items.items() if id(item) in described]:
            parts.append(f"These are the same as above: {', '.join(shared)}.\n")
        for name, item in items.items():
            if id(item) in described or not _is_ours(item):
                continue
            described.add(id(item))
            parts.append(_entry(name, item, "###"))
            for own, member in _members(item) if inspect.isclass(item) else ():
                parts.append(_entry(f"{name}.{own}", member, "####"))
    return "\n".join(parts)


if __name__ == "__main__":
    METRICS.write_text(metrics())
