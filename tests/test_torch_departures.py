"""A plan takes effect however the model is called, or says once that it does not."""

import pickle

import pytest
import torch
import transformers
from torch import nn
from torch_networks import NETWORKS, measured_peak

import memviz as mv


class Task(nn.Module):
    """As a LightningModule is written."""

    def __init__(self):
        super().__init__()
        blocks = ((nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(6))
        self.net, self.head = nn.Sequential(*sum(blocks, ())), nn.Linear(64, 4)
        self.activation = torch.tanh

    def forward(self, x):
        return self.activation(self.head(self.net(x))).exp()

    def training_step(self, batch, batch_idx):
        return {"loss": self._loss(*batch)}

    def _loss(self, x, y):
        return nn.functional.mse_loss(self.head(self.net(x)), y)

    def through_forward(self, x):
        return self(x).sum()

    def weight_norm(self):
        return self.head.weight.norm()


X, Y = torch.randn(2048, 64), torch.randn(2048, 4)


def least(graph):
    return mv.search_plan(graph, effort="quick", progress=False)


def peak(model, loss):
    model.zero_grad()
    return measured_peak(lambda: loss().backward())


def test_methods_that_skip_forward_follow_the_plan():
    graph = mv.trace(model := Task(), (X,))
    planned = mv.apply(model, plan := least(graph))
    promised, plain = mv.simulate(graph, plan).peak_bytes, peak(model, lambda: model._loss(X, Y))
    expected = [each.grad for each in model.parameters()]
    for twin in (pickle.loads(pickle.dumps(planned)), planned):
        assert peak(twin, lambda: twin.through_forward(X)) < 1.05 * promised  # noqa: B023
        assert peak(twin, lambda: twin.training_step((X, Y), 0)["loss"]) < 1.05 * promised  # noqa: B023
    assert promised < 0.5 * plain
    torch.testing.assert_close([each.grad for each in model.parameters()], expected, rtol=0, atol=0)
    assert planned.weight_norm() == model.weight_norm()


def test_a_method_is_traced_planned_and_measured_as_the_step():
    model, inputs = Task(), ((X, Y), 0)
    plan = least(graph := mv.trace(model.training_step, inputs))
    promised = mv.simulate(graph, plan).peak_bytes
    for step in (mv.apply(model, plan).training_step, mv.apply(model.training_step, plan)):
        assert peak(model, lambda: step(*inputs)["loss"]) == pytest.approx(promised, rel=0.02)  # noqa: B023
    result = mv.measure(model.training_step, inputs, plan, device="cpu", steps=1, progress=False)
    assert (result.status, result.measured_bytes) == ("ok", pytest.approx(promised, rel=0.02))
    with pytest.raises(mv.ModelError, match=r"training_step\(batch, batch_idx\) does not take"):
        mv.trace(model.training_step, (X,))


def said(work, times=2):
    with pytest.warns(mv.DepartureWarning) as caught:
        for _ in range(times):
            work()
    [warning] = [each for each in caught if each.category is mv.DepartureWarning]
    assert warning.filename == __file__
    return str(warning.message)


def test_a_method_that_leaves_out_planned_operators_names_them():
    graph = mv.trace(model := Task(), (X,))
    planned = mv.apply(model, graph.plan_for(graph.select(["net.1", "tanh"])))
    message = said(lambda: planned.training_step((X, Y), 0))
    assert "never runs the planned tanh#0" in message
    assert "Task.training_step is not what the plan was made for" in message


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Task().net)

    def forward(self, x):
        return self.encode(x)

    def encode(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def two_views(self, x):
        assert self.layers
        return self.encode(x).sum() + self.encode(2 * x).sum()

    def whole_step(self, x):
        for layer in self.layers:
            x = layer(x)
        x.sum().backward()


def test_layers_that_a_method_calls_one_by_one_follow_the_plan_or_say_so():
    graph = mv.trace(model := Layers(), (X,))
    planned = mv.apply(model, plan := least(graph))
    promised = mv.simulate(graph, plan).peak_bytes
    assert peak(model, lambda: planned.encode(X).sum()) == pytest.approx(promised, rel=0.02)
    assert peak(model, lambda: planned.two_views(X)) < 2 * promised
    assert "one by one" in said(lambda: planned.whole_step(X))


@pytest.mark.parametrize("name", ["bart", "opt"])
def test_a_mask_of_ones_that_the_model_makes_is_no_departure(name):
    sizes = {"num_hidden_layers": 2, "decoder_layers": 2, "hidden_size": 64, "vocab_size": 99}
    config = transformers.AutoConfig.for_model(name, num_attention_heads=4, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    inputs = dict.fromkeys(["input_ids", "labels"], torch.randint(3, 99, (2, 64)))
    graph = mv.trace(model, inputs)
    planned = mv.apply(model, graph.plan_for(graph.recomputable))
    assert planned(**inputs).loss.isfinite()


def test_another_branch_names_the_first_operator_that_differs():
    graph = mv.trace(model := Task(), (X,))
    planned = mv.apply(model, plan := graph.plan_for(graph.select("gelu")))
    model.activation = torch.sigmoid
    assert "runs sigmoid#0 where the plan has tanh#0" in said(lambda: planned(X))
    other = mv.trace(model, (X,))
    assert "runs sigmoid#0 where the plan has tanh#0" in said(lambda: mv.simulate(other, plan), 1)


def test_a_planned_operator_without_a_gradient_that_never_runs_is_named():
    model = Task()
    model.activation = lambda x: x * torch.ones(len(x), 4).cumsum(0)
    graph = mv.trace(model, (X,))
    planned = mv.apply(model, graph.plan_for(graph.select("cumsum")))
    model.activation = lambda x: x * torch.ones(len(x), 4)
    assert "never runs the planned cumsum#0" in said(lambda: planned(X))


def test_a_loss_that_differs_is_no_departure():
    case = NETWORKS["llama"](1)
    graph = mv.trace(case.module, case.inputs)
    for plan in (least(graph), graph.plan_for(graph.recomputable)):
        planned = mv.apply(case.module, plan)
        divided = planned(**case.inputs, num_items_in_batch=torch.tensor(4 * 127)).loss
        torch.testing.assert_close(divided, case.module(**case.inputs).loss)
        assert planned(input_ids=case.inputs["input_ids"]).loss is None  # as label smoothing does


@pytest.mark.parametrize("where", ["around", "before", "inside"])
def test_under_torch_compile_the_plan_holds_and_says_what_that_costs(where):
    plan = least(graph := mv.trace(model := Task(), (X,)))
    if where != "around":
        (model if where == "before" else model.net).compile(backend="eager")
    planned = mv.apply(model, plan)
    planned = torch.compile(planned, backend="eager") if where == "around" else planned
    assert "runs eagerly" in said(lambda: planned(X))
    assert peak(model, lambda: planned(X).sum()) < 1.05 * mv.simulate(graph, plan).peak_bytes
