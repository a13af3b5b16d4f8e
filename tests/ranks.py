"""Real DDP and FSDP2 iterations of a small language model, on a fake group or on two processes."""

import gc
import json
import sys
import warnings
from contextlib import contextmanager
from time import sleep
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile, record_function
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch_networks import residual

import memviz as mv


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out, self.drop = nn.Linear(width, width), nn.Dropout(dropout)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.drop(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.mlp(x)


class Decoder(nn.Module):
    """Its vocabulary is no multiple of any number of cards."""

    def __init__(self, width=128, depth=4, *, tied=False, frozen=False, twice=False, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(1001, width)
        self.layers = nn.ModuleList(Block(width, dropout) for _ in range(depth))
        self.head = nn.Linear(width, 1001, bias=False)
        self.rounds = 1 + twice
        if tied:
            self.head.weight = self.words.weight
        for name, weight in self.named_parameters():
            weight.requires_grad_(not frozen or ".out." in name)

    def forward(self, tokens):
        x = self.words(tokens)
        for layer in [*self.layers] * self.rounds:
            x = layer(x)
        return functional.cross_entropy(self.head(x).flatten(0, 1).float(), tokens.flatten())


class Setup(NamedTuple):
    engine: str = "fsdp"
    model: dict = {}
    batch: int = 1
    policy: MixedPrecisionPolicy = MixedPrecisionPolicy()
    plan: str = ""
    """`applied` or `exported`."""
    accumulate: bool = False
    dtype: torch.dtype = torch.float32

    def decoder(self):
        """With a first block, a last one and one between, which FSDP each gathers differently."""
        return Decoder(depth=3, **self.model).to(self.dtype)

    def tokens(self, seed=0):
        return torch.randint(1001, (self.batch, 64), generator=torch.Generator().manual_seed(seed))

    def graph(self, **options):
        options |= {"sharding": self.engine, "cards": dist.get_world_size(), "optimizer": "adamw"}
        options |= {"mixed_precision": self.policy, "accumulate": self.accumulate}
        return mv.trace(self.decoder(), (self.tokens(),), **options)

    def plan_for(self, graph):
        if self.plan == "exported":
            return mv.module_plan(graph, keep=["*.qkv", "attention"])
        return mv.search_plan(graph, effort="quick", progress=False) if self.plan else mv.Plan()

    def wrapped(self, graph=None, plan=None, device="cpu"):
        model = self.decoder()
        if self.plan == "exported":
            exec(mv.to_checkpoint_code(graph, plan), code := {})
            code["add_checkpoints"](model)
        model = mv.apply(model, plan) if self.plan == "applied" else model
        if self.engine == "ddp":
            # gloo's thread may be the one to free the broadcast's copy, which the profiler misses.
            model = nn.parallel.DistributedDataParallel(model, init_sync=False)
            if dist.get_backend() == "fake":  # whose sums give no result
                model.register_comm_hook(None, noop_hook)
            return model
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        for unit in (*model.layers, model):
            fully_shard(unit, mesh=mesh, mp_policy=self.policy)
        return model

    def iterate(self, model, optimizer, tokens):
        optimizer.zero_grad()
        for _ in range(2 * self.accumulate):
            with without_sync(model):
                model(tokens).backward()
        model(tokens).backward()
        optimizer.step()

    def rehearsed(self):
        """The most allocated and reserved by one of eight ranks. It runs on the stand-in."""
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        with fake_group(8):
            model, tokens = self.wrapped(device="cuda"), self.tokens().cuda()
            optimizer = torch.optim.AdamW(model.parameters())
            torch.cuda.empty_cache()
            for _ in range(2):
                torch.cuda.reset_peak_memory_stats()
                self.iterate(model, optimizer, tokens)
        return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()

    def peaks(self):
        """The predicted peak of a steady iteration, and that of a real one."""
        plan, tokens = self.plan_for(graph := self.graph()), self.tokens()
        gc.collect()
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            model = self.wrapped(graph, plan)
            optimizer = torch.optim.AdamW(model.parameters())
            for name in ("first", "second", "steady")[self.accumulate :]:
                with record_function(name):
                    self.iterate(model, optimizer, tokens)
        return mv.simulate(graph, plan).iteration.allocated_bytes, _steady_peak(profiler)

    def trained(self, graph):
        """This rank's losses and shards, after steps of two micro-batches each."""
        model, losses = self.wrapped(graph, self.plan_for(graph)), []
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(3):
            optimizer.zero_grad()
            for part in range(2):
                loss = model(self.tokens(seed=100 * dist.get_rank() + 2 * step + part))
                loss.backward()
                losses.append(loss.detach())
            optimizer.step()
        return losses + [weight.to_local() for weight in model.parameters()]


@contextmanager
def without_sync(model):
    """As trainers run all but the last micro-step."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def _steady_peak(profiler):
    """Without gloo's own copies, which its threads free when they get to it."""

    def allocations(events, within):
        for each in events:
            if each.name == "[memory]":
                yield each.start_time_ns, each.extra_fields, within
            yield from allocations(each.children, (*within, each.name))

    tree, live, peak = profiler.profiler.kineto_results.experimental_event_tree(), {}, 0
    start = next(each.start_time_ns for each in tree if each.name == "steady")
    for time, fields, within in sorted(allocations(tree, ()), key=lambda each: each[0]):
        live.pop(fields.ptr, None)
        if fields.alloc_size > 0 and not any(n.startswith(("c10d::", "gloo:")) for n in within):
            live[fields.ptr] = fields.alloc_size
            peak = max(peak, sum(live.values()) * (time >= start))
    return peak


MIXED = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


@contextmanager
def fake_group(cards):
    dist.init_process_group("fake", rank=0, world_size=cards, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def _wait_until_let_go(work, wait=dist.Work.wait):
    """gloo's thread holds the tensors a moment longer, and the profiler misses what it frees."""
    is_done = wait(work)
    sleep(0.02)
    return is_done


def _trained_under_ddp(is_planned):
    """The state of a network with statistics and dropout, which each rank seeds differently."""
    torch.manual_seed(dist.get_rank())
    case = residual()
    graph = mv.trace(case.module, case.inputs, loss=case.loss)
    plan = graph.plan_for(graph.topology.recomputable)
    model = mv.apply(case.module, plan) if is_planned else case.module
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        with model.no_sync():
            case.step(model)
        case.step(model)
        optimizer.step()
    return model.state_dict()


def _on_two_ranks():
    found = {"peaks": {}, "same": {}}
    for name, setup in {
        "planned fsdp": Setup(batch=8, plan="applied"),
        "fsdp, mostly weights": Setup(),
        "ddp": Setup("ddp", batch=4),
    }.items():
        with patch.object(dist.Work, "wait", _wait_until_let_go):
            found["peaks"][name] = setup.peaks()
    for name, setup in {
        "dropout": Setup(model={"width": 32, "dropout": 0.2, "tied": True}, batch=16),
        "mixed and frozen": Setup(model={"width": 32, "frozen": True}, batch=16, policy=MIXED),
    }.items():
        plain = setup.trained(graph := setup.graph())
        for how in ("applied", "exported"):
            planned = setup._replace(plan=how).trained(graph)
            found["same"][f"{name}, {how}"] = all(map(torch.equal, plain, planned))
    plain, planned = _trained_under_ddp(False), _trained_under_ddp(True)
    torch.testing.assert_close(planned, plain, rtol=0, atol=0)
    return found | {"ddp weight": planned["module.0.weight"].tolist()}


if __name__ == "__main__":
    warnings.simplefilter("error", mv.DepartureWarning)
    torch.set_num_threads(1)
    _, rank, folder = sys.argv
    dist.init_process_group("gloo", f"file://{folder}/store", rank=int(rank), world_size=2)
    print(json.dumps(_on_two_ranks()))
    dist.destroy_process_group()
