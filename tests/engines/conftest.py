"""Starts the engines that --engine names, once for the whole run."""

import pytest
from gateway import Gateway
from servers import LlamaCpp, Sglang, Simulated, Triton, Vllm

REAL = {each.kind: each for each in [LlamaCpp, Sglang, Triton, Vllm]}


def pytest_addoption(parser):
    parser.addoption("--engine", choices=REAL, required=True)
    parser.addoption("--replicas", type=int, default=1)
    parser.addoption("--simulated", action="store_true", help="test the engine's imitation")


def pytest_generate_tests(metafunc):
    """A test marked `each(table)` runs for each of the engine's rows in that table."""
    for mark in metafunc.definition.iter_markers("each"):
        rows = mark.args[0].get(metafunc.config.option.engine, {})
        metafunc.parametrize("api, expected", rows.items(), ids=list(rows))


def pytest_collection_modifyitems(config, items):
    """Leaves out what is not about this engine, so that a skip always means something missing."""

    def applies(item):
        if item.get_closest_marker("simulated") and not config.option.simulated:
            return False
        tables = [mark.args[0] for mark in item.iter_markers("each")]
        lists = [mark.args for mark in item.iter_markers("only")]
        return all(config.option.engine in kinds for kinds in tables + lists)

    items[:] = filter(applies, items)


@pytest.fixture(scope="session")
def fleet(request, tmp_path_factory):
    option = request.config.option
    engines = []
    for _ in range(option.replicas):
        folder = tmp_path_factory.mktemp(option.engine)
        engine = (
            Simulated(folder, option.engine) if option.simulated else REAL[option.engine](folder)
        )
        engine.start()
        request.addfinalizer(engine.stop)
        engines.append(engine)
    for engine in engines:
        engine.wait_until_ready()
    return engines


@pytest.fixture(scope="session")
def engine(fleet):
    return fleet[0]


@pytest.fixture(scope="module")
def gateway(fleet, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway"), fleet) as gateway:
        yield gateway
