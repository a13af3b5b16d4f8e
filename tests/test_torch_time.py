"""The estimates of time against PyTorch's own counts, and the comparison with its checkpoints."""

import pytest
import torch
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import memviz as mv
from memviz.planning.modules.peers import peer_plans
from memviz.structure import work


def blocks(count=6):
    return nn.Sequential(
        *(
            nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64), nn.LayerNorm(64))
            for _ in range(count)
        )
    )


def convolutions():
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ConvTranspose2d(32, 8, 2)
    return nn.Sequential(*layers), {"input": torch.ones(2, 3, 32, 32)}


def half_frozen():
    model = blocks()
    model[1::2].requires_grad_(False)
    return model, {"input": torch.ones(8, 64)}


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 99}
    config = transformers.LlamaConfig(num_attention_heads=2, attn_implementation="eager", **sizes)
    tokens = torch.ones(2, 24, dtype=torch.int64)
    return transformers.LlamaForCausalLM(config), {"input_ids": tokens, "labels": tokens}


@pytest.mark.parametrize("build", [convolutions, half_frozen, llama])
def test_a_whole_step_has_the_flops_that_pytorch_counts(build):
    model, inputs = build()
    graph = mv.trace(model, inputs)
    with FlopCounterMode(display=False) as counter:
        output = model(**inputs)
        getattr(output, "loss", output).sum().backward()
    flops = work._flops(graph, work._operands(graph.topology)).sum()
    assert flops == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_a_graph_keeps_the_rates_of_the_cpu_that_traced_it(tmp_path):
    graph = mv.trace(blocks(), (torch.ones(8, 64),))
    graph.save(tmp_path / "graph.json")
    assert mv.Graph.load(tmp_path / "graph.json").rates == graph.own_rates is not None


@pytest.mark.parametrize("share", [0.5, 0.8])
def test_a_selective_export_is_chosen_only_where_it_is_quicker(share):
    graph = mv.trace(blocks(12), (torch.ones(4096, 64),), keep_output=False)
    budget = int(share * mv.simulate(graph).peak_bytes)
    free, whole = (mv.module_plan(graph, budget=budget, whole=each) for each in (False, True))
    assert mv.simulate(graph, free).seconds <= mv.simulate(graph, whole).seconds
    fused = mv.module_plan(graph, budget=budget, compiled=True)
    assert mv.simulate(graph, fused).recompute < mv.simulate(graph, whole).recompute


def test_a_comparison_runs_pytorchs_own_checkpoints_and_the_users_plans(tmp_path):
    model = blocks().insert(0, nn.Linear(8, 64))
    model[1].append(nn.BatchNorm1d(64))
    case = model, (torch.randn(2048, 8),)
    own = mv.module_plan(mv.trace(*case), "[12]")
    table = mv.compare(case, "quick", plans={"mine": own}, measure=True, steps=2, device="cpu")
    names = ["no checkpoints", "every block", "checkpoint_sequential", "selective", "mine"]
    assert list(table.index) == [*names, "memviz, at every block's peak", "memviz"]
    assert table["measured_bytes"].tolist() == pytest.approx(table["peak_bytes"].tolist(), rel=0.02)
    assert table.loc[names, "measured_bytes"].is_unique
    assert list(table["status"]) == ["ok", *["differs"] * 3, *["ok"] * 3]
    assert "selective: PyTorch's own checkpoints update moving statistics" in table.assumed
    assert (table["spread_seconds"] > 0).all()
    ax = mv.plot.comparison(table)
    labels = [each.get_text() for each in ax.get_legend().texts]
    assert labels == [n + " (differs)" * (e != "ok") for n, e in table["status"].items()]
    mv.plot.save(ax, tmp_path / "comparison.pdf", width="one")
    with pytest.raises(mv.UsageError, match="'selective' names a row already"):
        mv.compare(case, "quick", plans={"selective": own})


def test_checkpoint_sequential_takes_in_the_stem():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide, self.norm = nn.Linear(8, 512), nn.BatchNorm1d(512)
            self.narrow = nn.Linear(512, 64)
            self.blocks = blocks()

        def forward(self, x):
            return self.blocks(self.narrow(self.norm(self.wide(x))))

    net, x = Net(), torch.randn(2048, 8)
    graph = mv.trace(net, (x,), keep_output=False)
    plan = peer_plans(graph)["checkpoint_sequential"]
    assert plan.segments[0][:3] == ("wide", "norm", "narrow")


def test_blocks_whose_results_are_also_read_later_are_no_sequence():
    class Pyramid(nn.Module):
        def __init__(self):
            super().__init__()
            self.low, self.high = blocks(3), blocks(3)

        def forward(self, x):
            return (low := self.low(x)) * self.high(low)

    plans = peer_plans(mv.trace(Pyramid(), (torch.ones(64, 64),)))
    assert "every block" in plans
    assert "checkpoint_sequential" not in plans
