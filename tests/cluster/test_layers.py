"""C++ includes run one way, as the table of folders in docs/architecture.md says."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.quick

ROOT = Path(__file__).resolve().parents[2]
MOST_UNITS = 20

# In each of these lists, a folder may include those before it.
COMMON = [
    "common",
    "common/base",
    "common/net",
    "common/sharding",
    "common/checkpoint",
    "common/optimizers",
    "common/device",
]
SERVER = [*COMMON, "server"]
WORKER = [
    *COMMON,
    "worker/base",
    "worker/protocol",
    "worker/collectives",
    "worker/state",
    "worker/peers",
    "worker/checkpoint",
    "worker/feed",
    "worker/step",
    "worker/service",
]
CLIENT = [*COMMON, "client", "client/internal"]
MAY_INCLUDE = {
    **{layer: stack[:i] for stack in (SERVER, WORKER, CLIENT) for i, layer in enumerate(stack)},
    "client/feed": [*COMMON, "client"],
    "client/cli": [*COMMON, "client"],
    "client/embedded": [*SERVER, *WORKER, *CLIENT],
    "client/python": [*COMMON, "client", "client/embedded"],
}
# These hold one vendor's implementation of their parent's interfaces, and belong to its layer.
VENDORS = {"common/device/cuda", "worker/collectives/nccl"}

SOURCES = [
    path.relative_to(ROOT)
    for top in ("common", "server", "worker", "client")
    for path in (ROOT / top).rglob("*")
    if path.suffix in (".h", ".cc", ".cu")
]


def layer_of(path):
    return str(path.parent.parent if str(path.parent) in VENDORS else path.parent)


def includes_of(path):
    names = re.findall(r'^#include "(.+)"', (ROOT / path).read_text(), re.MULTILINE)
    return [Path(name) for name in names if (ROOT / name).exists()]


def test_every_folder_has_a_layer_and_a_row_in_the_architecture():
    assert {layer_of(path) for path in SOURCES} == set(MAY_INCLUDE)
    architecture = (ROOT / "docs/architecture.md").read_text()
    assert [layer for layer in MAY_INCLUDE if f"| `{layer}/` |" not in architecture] == []


@pytest.mark.parametrize("layer", MAY_INCLUDE)
def test_a_layer_includes_only_those_below_it(layer):
    strays = [
        f"{path} includes {header}"
        for path in SOURCES
        if layer_of(path) == layer
        for header in includes_of(path)
        if layer_of(header) not in (layer, *MAY_INCLUDE[layer])
    ]
    assert strays == []


@pytest.mark.parametrize("folder", [*MAY_INCLUDE, *sorted(VENDORS)])
def test_a_folder_is_small_enough_to_take_in(folder):
    assert len({path.stem for path in SOURCES if str(path.parent) == folder}) <= MOST_UNITS


def test_the_installed_headers_include_only_each_other():
    package = (ROOT / "cmake/Package.cmake").read_text()
    installed = set(map(Path, re.findall(r"[\w/]+\.h\b", package)))
    assert Path("client/session.h") in installed
    assert {header for path in installed for header in includes_of(path)} <= installed
