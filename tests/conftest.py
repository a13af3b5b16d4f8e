import gc
import os
import re
import sys

os.environ.update(MXNET_SUBGRAPH_BACKEND="NONE", MPLBACKEND="Agg")
os.environ["OMP_WAIT_POLICY"] = "passive"  # or the workers' idle threads spin on each other's cores

import pytest
from hypothesis import settings
from matplotlib import pyplot

import memviz as mv
from memviz.frameworks import standin

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

FRAMEWORKS = ("mxnet", "torch", "paddle", "tensorflow")
NEEDS_A_FRAMEWORK = re.compile(f"test_({'|'.join(FRAMEWORKS)}|browser|notebooks)")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only what needs no framework")


def pytest_collection_modifyitems(config, items):
    """On the stand-in for CUDA, the tests of values and time are left to a real card."""
    if standin.log():
        left = [each for each in items if each.get_closest_marker("values")]
        items[:] = [each for each in items if each not in left]
        config.hook.pytest_deselected(items=left)


def pytest_ignore_collect(collection_path, config):
    return (config.option.quick and NEEDS_A_FRAMEWORK.match(collection_path.name)) or None


@pytest.fixture(autouse=True)
def _without_frameworks(request, monkeypatch):
    if not NEEDS_A_FRAMEWORK.match(request.path.name):
        for name in FRAMEWORKS:
            monkeypatch.setitem(sys.modules, name, None)


@pytest.fixture(autouse=True)
def _settled_heap():
    """With four frameworks loaded, each collection that a test makes would take half a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def resnet50():
    return mv.zoo.graph("resnet-50")


@pytest.fixture(scope="session")
def small():
    """A small residual network: its symbol, its inputs and its graph."""
    from networks import small_resnet  # here, so that the PyTorch tests run without MXNet

    symbol, inputs = small_resnet()
    return symbol, inputs, mv.trace(symbol, inputs, name="small")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(autouse=True)
def _small_values_on_the_stand_in(request):
    if standin.log() and request.path.name.startswith("test_torch"):
        from memviz.frameworks.torch import rehearsal

        rehearsal.begin()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param
