"""A whole iteration: against real loops here, and against figures that others took on a card."""

import subprocess
import sys
from functools import partial
from itertools import accumulate

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile, record_function
from torch_networks import NETWORKS, of_release, peaks_on_the_card

import memviz as mv

MIB = 1 << 20
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.1),
    "momentum": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "adamw": torch.optim.AdamW,
}


def mlp(width=512):
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


def loop_peaks(build, make_optimizer, keep_output, device):
    """Allocated and reserved bytes of the second iteration of an ordinary loop."""

    def iterate(case, optimizer):
        optimizer.zero_grad()
        inputs = case.inputs
        output = case.module(**inputs) if isinstance(inputs, dict) else case.module(*inputs)
        loss = case.loss(output)
        output = output if keep_output else None
        loss.backward()
        optimizer.step()

    def train():
        case = build()
        iterate(case, optimizer := make_optimizer(case.module.parameters()))
        with record_function("second"):
            iterate(case, optimizer)

    if device == "cuda":
        return peaks_on_the_card(build(), make_optimizer, keep_output=keep_output)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        train()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    levels = list(accumulate(each.nbytes() * (each.name() == "[memory]") for each in events))
    return (max(levels[[each.name() for each in events].index("second") :]),) * 2


def wide(_):
    return NETWORKS["tied"](1)._replace(module=mlp(), inputs=(torch.randn(8, 512),), loss=torch.sum)


@pytest.mark.any_card
@pytest.mark.parametrize(
    ("name", "optimizer", "keep_output"),
    [
        ("wide", "momentum", False),
        ("wide", "adamw", False),
        ("wide", partial(torch.optim.AdamW, foreach=True), False),
        ("wide", partial(torch.optim.Adam, fused=True, amsgrad=True), False),
        ("wide", torch.optim.Adafactor, False),
        ("gpt2", "adamw", True),
        ("llama", "sgd", False),
    ],
)
def test_the_iteration_is_what_the_loop_takes(name, optimizer, keep_output, device):
    build = partial((NETWORKS | {"wide": wide})[name], 16 if device == "cuda" else 1)
    case, options = build(), {"optimizer": optimizer, "keep_output": keep_output, "device": device}
    iteration = mv.simulate(mv.trace(*case[:2], loss=case.loss, **options)).iteration
    make = OPTIMIZERS.get(optimizer, optimizer)
    allocated, reserved = loop_peaks(build, make, keep_output, device)
    assert iteration.allocated_bytes == pytest.approx(allocated, rel=0.01)
    assert iteration.reserved_bytes == pytest.approx(reserved, rel=0.03)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_name_means_what_the_default_implementation_does_on_a_card(name):
    named, traced = (
        mv.simulate(mv.trace(mlp(), {"x": (8, 512)}, gpu="T4", optimizer=each)).iteration
        for each in (name, OPTIMIZERS[name])
    )
    assert named.allocated_bytes == traced.allocated_bytes
    assert named.reserved_bytes == traced.reserved_bytes


def test_an_optimizer_may_take_its_groups_from_the_model_but_not_be_an_old_one():
    model, inputs = mlp(), {"x": (8, 512)}
    graph = mv.trace(model, inputs, optimizer=lambda _: torch.optim.Adam(model[0].parameters()))
    assert graph.resident["optimizer state"] == pytest.approx(2 * model[0].weight.nbytes, rel=0.01)
    old = torch.optim.Adam(model.parameters())
    with pytest.raises(mv.ModelError, match="a new optimizer"):
        mv.trace(model, inputs, optimizer=lambda _: old)


def test_the_kept_output_is_what_the_model_returns_and_not_autocasts_cache():
    case = NETWORKS["llama"](1)
    graph = mv.trace(*case[:2], autocast="bf16")
    with torch.autocast("cpu", torch.bfloat16):
        output = case.module(**case.inputs)
    cached = [x for layer in output.past_key_values.layers for x in (layer.keys, layer.values)]
    held = sum(each.nbytes for each in (output.loss, output.logits, *cached))
    assert graph.nbytes[list(graph.topology.outputs)].sum() == held


class Adapted(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, 32, bias=False)
        self.up = nn.Linear(32, frozen.out_features, bias=False)

    def forward(self, x):
        y = self.frozen(x)
        x = x.float()
        y = y + self.up(self.down(x)) * 2.0
        return y.half()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("sizes", "tokens", "attention", "allocated", "reserved"),
    [
        ((576, 1536, 30, 9, 3), (1, 4096), "eager", 3180.10693359375, 4476),
        ((2048, 8192, 24, 32, 32), (4, 1024), "sdpa", 6528.748046875, 7094),
    ],
    ids=["SmolLM2-135M", "SmolLM2-1.7B"],
)
def test_runs_recorded_on_a_t4(sizes, tokens, attention, allocated, reserved):
    """MiB as measured by the author of github.com/Anassbzdd/fitcheck, with checkpointed LoRA."""
    names = (
        "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    )
    config = transformers.LlamaConfig(
        vocab_size=49152, **dict(zip(names.split(), sizes, strict=True)), tie_word_embeddings=True
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float16, attn_implementation=attention
        ).requires_grad_(False)
        for layer in model.model.layers:
            for name, child in list(layer.self_attn.named_children()):
                setattr(layer.self_attn, name, Adapted(child))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.enable_input_require_grads()
    ids = torch.randint(99, tokens)
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
    graph = mv.trace(model.train(), inputs, gpu="T4", optimizer="adamw", keep_output=True)
    graph = of_release(graph, "2.10")  # whose allocator and workspaces these runs show
    assert mv.simulate(graph).iteration.allocated_bytes / MIB == allocated
    assert mv.simulate(graph).iteration.reserved_bytes / MIB == pytest.approx(reserved, rel=0.01)


class Attends(nn.Linear):
    def forward(self, x):
        return functional.scaled_dot_product_attention(*[super().forward(x)] * 3, is_causal=True)


@pytest.mark.parametrize(
    ("gpu", "dtype", "is_fused"),
    [("T4", "bf16", 0), ("T4", "fp16", 1), ("4090", "bf16", 1), ("H100", "bf16", 1)],
)
def test_attention_takes_the_kernel_of_the_card(gpu, dtype, is_fused):
    graph = mv.trace(Attends(64, 64), {"x": (2, 4, 4096, 64)}, gpu=gpu, dtype=dtype)
    assert (mv.simulate(graph).peak_bytes < 2 * 4 * 4096**2) == is_fused


def test_a_causal_model_gets_no_mask_on_a_card():
    ids = torch.randint(2000, (2, 4096))
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
    graph = mv.trace(NETWORKS["llama"](1).module, inputs, gpu="A100-80GB", dtype="bf16")
    assert all(kind.shape[-2:] != (4096, 4096) for kind in graph.types)


def test_models_that_ask_the_driver_trace_without_one():
    assert mv.trace(nn.GRUCell(8, 8), {"x": (4, 8)}, gpu="T4").training
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "vocab_size": 64}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, use_cache=False))
    ids = torch.randint(64, (2, 32))
    graph = mv.trace(model, {"input_ids": ids, "labels": ids}, gpu="H100", dtype="bf16")
    assert graph.flops[graph.select("grouped_mm")].sum() == 2 * (2 * 32 * 2) * 3 * 256 * 512


def test_a_build_without_a_cuda_guard_does_not_abort():
    program = """
import ctypes, pathlib, torch, memviz as mv
library = ctypes.CDLL(str(next(pathlib.Path(torch.__file__).parent.glob("lib/*c10.*"))))
(ctypes.c_void_p * 2).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")[1] = None
torch.cuda.is_available = lambda: False
print(mv.trace(torch.nn.Linear(4, 4), {"x": (2, 4)}, device="cuda").device)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "cuda\n", done.stderr


def test_fit_judges_by_the_iteration_and_says_what_would_help():
    with torch.device("meta"):
        model = nn.Sequential(*[nn.Linear(8192, 8192) for _ in range(20)])
    fit = partial(mv.fit, model, "4090", inputs={"x": (8, 8192)}, plan=mv.Plan())
    found = fit(optimizer="adam")
    assert (found.batch, found.graph.setup.gpu, found.graph.setup.keep_output) == (
        0,
        "RTX 4090",
        True,
    )
    assert found.profile.total_bytes < 0.9 * found.capacity_bytes
    for words in ("in the optimizer's step", "Adam(..., fused=True)", "output kept"):
        assert words in repr(found)
    assert found.ways.cheapest.name == "a fused optimizer"
    assert "allowance: workspace" not in found.bill().index
    assert fit(optimizer=partial(torch.optim.Adam, fused=True)).batch > 0

    explorer = mv.explore(mv.trace(model, {"x": (8, 8192)}, gpu="4090"), capacity="4090")
    assert "too large" in explorer.canvas.frame["above"]
    assert explorer.canvas.frame["peak"] > explorer.canvas.frame["room"] > 22 << 30


@pytest.mark.any_card
def test_measure_records_the_loop_that_was_asked_for(tmp_path, device):
    case, foreach = wide(1), partial(torch.optim.AdamW, foreach=True)
    result = mv.measure(*case[:2], optimizer=foreach, device=device, steps=1, progress=False)
    recorded, predicted = result.timeline, result.planned.predicted_timeline
    assert recorded.steps.phases[recorded.peak_step] == "optimizer"
    weights = sum(each.nbytes for each in case.module.parameters())
    assert recorded.allocated_bytes > 5 * weights
    parts = (each.breakdown()["bytes"][:4].tolist() for each in (recorded, predicted))
    assert next(parts) == pytest.approx(next(parts), rel=0.01)
    assert recorded.allocated_bytes == pytest.approx(predicted.allocated_bytes, rel=0.01)
    assert "0.weight.exp_avg" in set(recorded.tensors()["tensor"])
    result.save(tmp_path / "run.json")
    ax = mv.plot.overlay(mv.Measurement.load(tmp_path / "run.json"))
    assert ax.lines[0].get_ydata().max() * MIB == recorded.allocated_bytes


def test_the_saved_graph_of_the_zoo_is_fresh_and_the_published_network():
    saved, fresh = mv.zoo.graph("torch:gpt2"), mv.trace(mv.zoo.workload("torch:gpt2"))
    assert saved.parameters == 124_439_808
    peaks = [mv.simulate(each).iteration.allocated_bytes for each in (saved, fresh)]
    assert peaks[0] == pytest.approx(peaks[1], rel=0.001), "run `make data`"
