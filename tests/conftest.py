import os

os.environ.update(MXNET_SUBGRAPH_BACKEND="NONE", MPLBACKEND="Agg")
os.environ["OMP_WAIT_POLICY"] = "passive"  # or the workers' idle threads spin on each other's cores

import pytest
from hypothesis import settings
from matplotlib import pyplot

import memviz as mv

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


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


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param
