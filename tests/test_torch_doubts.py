"""Steps and settings whose figures are not simply read off a trace."""

import pytest
import torch
from torch import nn
from torch_networks import residual

import memviz as mv


class Skips(nn.Linear):
    def forward(self, x):
        return super().forward(x) + (x.sin() if torch.rand(()) < 0.5 else x)


class Spreads(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("edges", torch.eye(4).to_sparse())

    def forward(self, x):
        return torch.sparse.mm(self.edges, super().forward(x))


class Transforms(nn.Linear):
    def forward(self, x):
        return torch.fft.rfft(super().forward(x), 4096).real[:, :1]


@pytest.mark.parametrize(
    ("model", "options", "doubt"),
    [
        (nn.Sequential(nn.Linear(8, 8), nn.Dropout()).eval(), {}, "eval mode"),
        (Skips(8, 8), {"real": True}, "one draw"),
        (Spreads(), {"real": True}, "sparse"),
        (Spreads(), {}, "sparse"),
        (Transforms(8, 8), {}, "scratch memory is not known"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_no_guess_is_silent(model, options, doubt):
    with pytest.warns(mv.PredictionWarning, match=doubt):
        graph = mv.trace(model, (torch.randn(4, 8),), **options)
    assert doubt in mv.explore(graph).canvas.frame["above"]


def test_rescaling_to_other_kernels_warns():
    case = residual()
    graph = mv.trace(*case[:2], loss=case.loss)
    assert graph.doubts == graph.at(batch=2).doubts == ()
    for change, doubt in (({"batch": 1}, "batch=1"), ({"dtype": "fp16"}, "dtype=")):
        with pytest.warns(mv.PredictionWarning, match=doubt):
            graph.at(**change)
