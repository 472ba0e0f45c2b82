"""Checks that are too slow for every change. `./dev deploy-check` runs them."""

import pytest

from tests.deploy.containers import build_image, make_base
from tests.deploy.control_plane import ControlPlane, Namespace


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")) as plane:
        yield plane.start()


@pytest.fixture
def namespace(control_plane):
    return Namespace(control_plane)


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    make_base(tmp_path_factory.mktemp("base"))
    return build_image("localhost/shardkeep:test")
