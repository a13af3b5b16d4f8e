"""Graphs that need no framework, among them random ones, and all their plans."""

import itertools
import random
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

import memviz as mv
from memviz.core.topology import Operator, Reuse, Role
from memviz.frameworks.sketch import Sketch, Value, graph_from


def random_graph(seed, recomputation="replay", length=16):
    """With views, writes in place and second outputs; under replay also scratch, holds, copies."""
    allocator = "pool" if recomputation == "mirror" else "last-use"
    sketch_at = partial(_sketch, seed, recomputation, length)
    return graph_from(sketch_at, 4, name=f"random {seed}", framework="none", allocator=allocator)


def _sketch(seed, recomputation, length, batch):
    dice, values, operators = random.Random(seed), [], []
    replays = recomputation == "replay"

    def new(role, width):
        values.append(Value(f"tensor{len(values)}", role, (batch, width), "float32"))
        return len(values) - 1

    def sometimes(share, role, width):
        return (new(role, width),) if dice.random() < share else ()

    maps, saved = [new(Role.INPUT, 256)], []
    for at in range(length):
        inputs = tuple(dict.fromkeys([maps[-1], *dice.sample(maps[-4:], dice.randint(0, 1))]))
        kind = dice.choice(["product", "product", "in place", "view"]) if at else "product"
        width = dice.choice([64, 256, 1024]) if kind == "product" else values[inputs[0]].shape[1]
        maps.append(new(Role.FEATURE_MAP, width))
        outputs = (maps[-1], *sometimes(0.2, Role.WORKSPACE, 32))
        operator = Operator(
            name=f"layer{at}",
            kind=kind,
            inputs=inputs,
            outputs=outputs,
            key=f"{kind}#{at}",
            flops=(0, batch * dice.randint(1, 99)),
            reuses=() if kind == "product" else (Reuse(0, 0, view=kind == "view"),),
            scratch=sometimes(0.2 * replays, Role.WORKSPACE, 128),
            copies=sometimes(0.2 * replays, Role.WORKSPACE, 8),
            holds=tuple(set(maps[-4:-2]) - set(inputs)) if dice.random() < 0.2 * replays else (),
        )
        operators.append(operator)
        saved.append([tensor for tensor in inputs + outputs if dice.random() < 0.6])

    # Under mirroring the order is that of a walk from the results, so the gradients form a chain.
    gradient = maps[-1]
    for at in reversed(range(length)):
        inputs = tuple(dict.fromkeys([gradient, *saved[at]]))
        width = values[operators[at].inputs[0]].shape[1]
        gradient = new(Role.GRADIENT, width)
        operator = Operator(
            name=f"layer{at} backward",
            kind="gradient",
            inputs=inputs,
            outputs=(gradient,),
            after=() if replays else (at,),
            gradient_of=at,
            reuses=(Reuse(0, 0),) * (dice.random() < 0.5),
            holds=tuple(set(saved[at - 1]) - set(inputs)) if dice.random() < 0.2 * replays else (),
        )
        operators.append(operator)
    return Sketch(operators, values, length, (maps[-1], gradient), recomputation=recomputation)


def renamed(graph, position, name, **changes):
    operators, tensors = list(graph.operators), list(graph.tensors)
    operators[position] = msgspec.structs.replace(operators[position], name=name, **changes)
    for tensor in operators[position].outputs:
        tensors[tensor] = msgspec.structs.replace(tensors[tensor], name=name)
    topology = replace(graph.topology, operators=tuple(operators), tensors=tuple(tensors))
    return replace(graph, topology=topology)


def random_plan(graph, seed):
    dice = np.random.default_rng(seed)
    return graph.plan_for(dice.random(graph.topology.forward_count) < dice.choice([0.3, 0.7, 0.95]))


def every_plan(graph):
    """The peak, the extra time and the live bytes of each."""
    masks = itertools.product([False, True], repeat=graph.topology.forward_count)
    profiles = (mv.simulate(graph, graph.plan_for(np.array(mask))) for mask in masks)
    return {(each.peak_bytes, round(each.slowdown, 9), each.live_bytes) for each in profiles}


def figures(graph, plan):
    profile = mv.simulate(graph, plan)
    return profile.peak_bytes, round(profile.slowdown, 9)


def first_layers(graph):
    return [graph.operators[stage.operators[0]].name for stage in mv.stages(graph)]
