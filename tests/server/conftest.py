import pytest

import prism
from tests.server.process import serving
from tests.server.scripted import write_scripted
from tests.tiny import tiny_model, write_model


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    """Its context is so long that a request with no limit ends only if it is cancelled."""
    metadata, tensors = tiny_model(context=1 << 19)
    metadata["llama.pooling_type"] = 1
    return write_model(tmp_path_factory.mktemp("server") / "tiny.gguf", metadata, tensors)


@pytest.fixture(scope="session")
def model(path):
    with prism.load(path, threads=1) as model:
        yield model


@pytest.fixture(scope="session")
def server(path):
    with serving(path, "-t", 1) as server:
        yield server


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    path = write_scripted(tmp_path_factory.mktemp("server") / "scripted.gguf")
    with serving(path, "-t", 1) as server:
        yield server


def pytest_itemcollected(item):
    """The `openai` client marks `completions.create` so."""
    item.add_marker(pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning"))
