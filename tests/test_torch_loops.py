"""Loops and models that are not the usual ones, against real runs on the CPU."""

import json
import pickle
from functools import partial

import command
import lightning
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch_networks import UNet, measured_peak, residual
from torchvision.models import detection
from torchvision.ops import MultiScaleRoIAlign

import memviz as mv

MIB = 1 << 20


def stack(depth=6, width=256):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth)))


def allocated(graph, plan=None):
    return mv.simulate(graph, plan).iteration.allocated_bytes


def test_several_optimizers_step_one_after_another():
    def two(weights):
        return [torch.optim.Adam(weights[:8]), torch.optim.SGD(weights[8:], momentum=0.9)]

    def train():
        model, rows = stack(), torch.ones(16, 256)
        optimizers = two(list(model.parameters()))
        for _ in range(2):
            model.zero_grad()
            model(rows).sum().backward()
            [each.step() for each in optimizers]

    graph = mv.trace(stack(), (torch.ones(16, 256),), optimizer=two, keep_output=False)
    assert graph.setup.optimizer == "Adam and SGD"
    assert allocated(graph) == pytest.approx(measured_peak(train), rel=0.01)


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = stack(12)

    def training_step(self, rows, _):
        return self.net(rows).sum()

    def configure_optimizers(self):
        return {"optimizer": torch.optim.SGD(self.parameters())}


@pytest.mark.filterwarnings("ignore")
def test_lightning_holds_the_last_gradients_and_has_its_own_optimizer():
    rows = torch.ones(256, 256)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(max_steps=2, accelerator="cpu", **quiet)
    loader = torch.utils.data.DataLoader([rows] * 2, None, collate_fn=torch.clone)
    real = measured_peak(lambda: trainer.fit(Task(), loader))
    graph = mv.trace(Task().training_step, (rows, 0))
    assert allocated(graph) == pytest.approx(real, rel=0.03)
    assert allocated(graph.at(loop="plain")) < 0.9 * real


@pytest.mark.parametrize("options", [{}, {"sharding": "fsdp", "cards": 2}])
def test_a_graph_takes_accumulation_as_a_new_trace_would(options):
    model, inputs = stack(), (torch.ones(64, 256),)
    traced = mv.trace(model, inputs, accumulate=True, **options).at(batch=512)
    changed = mv.trace(model, inputs, **options).at(accumulate=True, batch=512)
    assert changed.resident == traced.resident and not changed.fault()
    assert allocated(changed) == pytest.approx(allocated(traced), rel=0.005)


def test_an_evaluation_is_part_of_the_verdict_and_of_a_saved_graph(tmp_path):
    def train():
        model, rows = stack(2), torch.ones(8, 256)
        optimizer = torch.optim.AdamW(model.parameters())
        model(rows).sum().backward()
        optimizer.step()
        with torch.no_grad():
            gathered = output = model(torch.ones(1000, 256))
            for _ in range(9):
                output = model(rows := torch.ones(1000, 256))
                gathered = torch.cat([gathered, output])

    graph = mv.trace(stack(2), (torch.ones(8, 256),), eval_batch=1000, eval_samples=10_000)
    assert allocated(graph) == pytest.approx(measured_peak(train), rel=0.01)
    graph.save(tmp_path / "graph.json")
    fit = mv.fit(tmp_path / "graph.json", "16MiB", effort="quick")
    assert fit.batch == 0 and "in the evaluation" in repr(fit) and "outputs.append" in repr(fit)
    with pytest.raises(mv.UsageError, match="eval_batch= needs the model"):
        mv.trace(stack(2), (torch.ones(8, 256),)).at(eval_batch=4)


@pytest.mark.parametrize("is_in_the_loss", [False, True])
def test_a_model_that_is_called_twice_gets_a_useful_module_plan(is_in_the_loss):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(*(stack(3, 64) for _ in range(6)))

        def forward(self, rows):
            return functional.mse_loss(self.net(rows), self.net(2 * rows))

    twice, rows = Twice(), torch.ones(2048, 64)
    model = twice.net if is_in_the_loss else twice
    loss = (lambda out: functional.mse_loss(out, model(2 * rows))) if is_in_the_loss else torch.sum
    graph = mv.trace(model, (rows,), loss=loss)
    plan, plain = mv.module_plan(graph), measured_peak(lambda: loss(model(rows)).backward())
    exec(mv.to_checkpoint_code(graph, plan), code := {})
    code["add_checkpoints"](model), model.zero_grad()
    real = measured_peak(lambda: loss(model(rows)).backward())
    assert mv.simulate(graph, plan).peak_bytes == pytest.approx(real, rel=0.03)
    assert real < 0.4 * plain


@pytest.mark.filterwarnings("ignore::memviz.PredictionWarning")
def test_a_detector_on_a_card_has_the_shapes_that_its_values_give_on_the_cpu():
    blocks = (
        nn.Sequential(nn.Conv2d(n, 32, 3, 1, 1), nn.ReLU(), nn.Conv2d(32, 32, 1), nn.ReLU())
        for n in (3, 32, 32, 32)
    )
    (backbone := nn.Sequential(*blocks, nn.AvgPool2d(8))).out_channels = 32
    model = detection.FasterRCNN(
        backbone,
        min_size=96,
        max_size=96,
        rpn_anchor_generator=detection.anchor_utils.AnchorGenerator(((16, 32),), ((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 7, 2),
        box_head=detection.faster_rcnn.TwoMLPHead(32 * 49, 64),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(64, 3),
    )
    target = {"boxes": torch.tensor([[8.0, 8, 40, 48]]), "labels": torch.tensor([1])}
    inputs = [torch.rand(3, 96, 96) for _ in range(2)], [target, dict(target)]
    options = {"loss": lambda losses: sum(losses.values()), "real": True}
    here, there = (mv.trace(model, inputs, gpu=each, **options) for each in (None, "T4"))
    rows = [
        mv.layers(each).set_index("layer")["shape"]["roi_heads.box_head.fc6"]
        for each in (here, there)
    ]
    assert rows[0] == rows[1] and there.device == "cuda"
    peaks = [mv.simulate(there, each).peak_bytes for each in (None, mv.module_plan(there))]
    assert peaks[1] < 0.85 * peaks[0]


def test_the_largest_resolution_fits_and_the_next_does_not():
    def real(side, plan):
        def train():
            model, images = mv.apply(UNet(), plan), torch.ones(2, 3, side, side + side // 32 * 16)
            model(images).sum().backward()

        return measured_peak(train)

    options = {"optimizer": "sgd", "keep_output": False, "effort": "quick"}
    fit = mv.fit(UNet(), "40MiB", inputs=(torch.ones(2, 3, 32, 48),), grow="resolution", **options)
    assert 32 < fit.resolution < fit.planned_resolution
    for side, plan in ((fit.resolution, mv.Plan()), (fit.planned_resolution, fit.plan)):
        assert real(side, plan) <= 40 * MIB < real(side + 16, plan)
    assert repr(pickle.loads(pickle.dumps(fit))) == repr(fit)
    flat = nn.Sequential(nn.Flatten(), nn.Linear(192, 8))
    with pytest.raises(mv.ShapeError, match="cannot grow from 8: at 24×24"):
        mv.fit(flat, "40MiB", inputs={"input": (2, 3, 8, 8)}, grow="resolution")


class OneByOne(nn.Sequential):
    """As Qwen-VL goes through its images, and Mamba through its tokens."""

    def __init__(self, axis):
        super().__init__(*(each for _ in range(6) for each in (nn.Linear(64, 64), nn.GELU())))
        self.axis = axis

    def forward(self, x):
        parts = (x.select(self.axis, at) for at in range(x.shape[self.axis]))
        return torch.stack([nn.Sequential.forward(self, each) for each in parts])


@pytest.mark.parametrize("grow", ["batch", "length"])
def test_a_size_that_the_model_loops_over_is_traced_size_by_size(grow):
    axis = int(grow == "length")

    def example(size):
        return torch.ones(*[(size, 256), (256, size)][axis], 64)

    def real(size, plan):
        return measured_peak(lambda: mv.apply(OneByOne(axis), plan)(example(size)).sum().backward())

    options = {"optimizer": "sgd", "keep_output": False, "inputs": (example(2),), "length_axis": 1}
    fit = mv.fit(OneByOne(axis), "4MiB", grow=grow, effort="quick", batch_axis=0, **options)
    plain, planned = getattr(fit, grow), getattr(fit, f"planned_{grow}")
    assert real(plain, mv.Plan()) <= 4 * MIB < real(plain + 1, mv.Plan())
    assert planned > 2 * plain
    assert real(planned, fit.plan) <= 4 * MIB
    assert "traced" in repr(fit)
    table = getattr(mv.sweep, grow)(OneByOne(axis), [5], batch_axis=0, **options)
    assert table["allocated_bytes"][0] == pytest.approx(real(5, mv.Plan()), rel=0.01)


def test_a_loop_over_an_axis_that_may_not_be_the_batch_is_not_grown():
    x = (torch.ones(4, 256, 64),)
    with pytest.raises(mv.ShapeError, match=r"cannot grow from 4.*batch_axis="):
        mv.fit(OneByOne(0), "4MiB", inputs=x)
    names = [each.name for each in mv.ways_out(OneByOne(0), "3MiB", inputs=x).rows]
    assert "a smaller batch with accumulation" not in names
    ways = mv.ways_out(OneByOne(0), "3MiB", inputs=x, batch_axis=0)
    assert ways["a smaller batch with accumulation"].options["batch"] == 2


def test_with_batchnorm_a_plan_is_preferred_to_a_smaller_batch(tmp_path):
    case = residual(batch=32, side=32, blocks=8)
    graph = mv.trace(case.module, case.inputs, loss=case.loss)
    room = int(0.6 * allocated(graph))
    ways = mv.ways_out(graph, room)
    assert ways.cheapest == ways["a plan"] and ways.cheapest.reserved_bytes <= room
    smaller = ways["a smaller batch with accumulation"]
    assert smaller.fits and not smaller.keeps_training
    graph.save(tmp_path / "graph.json")
    done = command.run("ways", tmp_path / "graph.json", "--capacity", room, "--json")
    assert json.loads(done.stdout)["cheapest"] == "a plan"


def test_the_ways_out_start_from_the_training_as_it_is():
    model, inputs = stack(12), (torch.ones(4096, 256),)
    planned = mv.trace(mv.apply(model, mv.module_plan(mv.trace(model, inputs))), inputs)
    assert mv.ways_out(planned, allocated(planned)).cheapest.name == "no change"
    inference = mv.trace(model, inputs, training=False)
    assert mv.ways_out(inference, allocated(inference) // 2).cheapest.name == "a smaller batch"
    fit = mv.fit(model, "64MiB", inputs=inputs, keep="*", effort="quick")
    assert fit.ways.rows and not any(each.plan for each in fit.ways.rows)
    assert pickle.loads(pickle.dumps(fit)).batch == fit.batch

    third_moment = partial(torch.optim.AdamW, amsgrad=True)
    graph = mv.trace(model, (torch.ones(1, 256),), gpu="T4", optimizer=third_moment)
    assert not any("optimizer" in each.name for each in mv.ways_out(graph, "20MiB").rows)


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_a_table_of_positions_that_is_resized_takes_what_is_predicted(mode):
    class Placed(nn.Module):
        def __init__(self):
            super().__init__()
            self.places = nn.Parameter(torch.ones(1, 16, 128, 128))

        def forward(self, patches):
            places = functional.interpolate(self.places, (4, 4), mode=mode)
            return (patches + places.flatten(2).transpose(1, 2)).square()

    model, patches = Placed(), torch.ones(3, 16, 16)
    real = measured_peak(lambda: model(patches).sum().backward())
    assert real > 2 * model.places.nbytes
    assert mv.simulate(mv.trace(model, (patches,))).peak_bytes == pytest.approx(real, rel=0.02)


def test_a_real_run_is_repeated_at_the_lengths_that_a_sweep_names():
    model = nn.Sequential(nn.Embedding(9, 16), nn.Linear(16, 16))
    short, long = ((torch.ones(2, length, dtype=torch.long),) for length in (8, 64))
    table = mv.sweep.length(model, [64], inputs=short, real=True)
    assert table["peak_bytes"][0] == mv.simulate(mv.trace(model, long, real=True)).peak_bytes
