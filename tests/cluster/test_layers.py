"""Includes run one way, as the table in docs/architecture.md says."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
WORKER = ["worker/optimizers", "worker/device", "worker/collectives", "worker"]
MAY_INCLUDE = {
    "common": [],
    "server": ["common"],
    **{layer: ["common", *WORKER[:index]] for index, layer in enumerate(WORKER)},
    "client": ["common", "worker/device"],
    "client/embedded": ["common", "server", "client", *WORKER],
}
# The Python module puts embedded mode together with the rest.
DOORS = {("client", "client/embedded/embedded.h")}


def layer_of(path):
    return max((name for name in MAY_INCLUDE if path.startswith(f"{name}/")), key=len, default=None)


@pytest.mark.parametrize("layer", MAY_INCLUDE)
def test_a_layer_includes_only_those_below_it(layer):
    files = [
        file
        for file in (ROOT / layer).rglob("*")
        if file.suffix in (".h", ".cc", ".cu") and layer_of(str(file.relative_to(ROOT))) == layer
    ]
    strays = [
        (file.name, header)
        for file in files
        for header in re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE)
        if layer_of(header) not in (None, layer, *MAY_INCLUDE[layer])
        and (layer, header) not in DOORS
    ]
    assert files
    assert not strays
