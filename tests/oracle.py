"""A step run value by value in the memory that its Timeline describes, without the simulation."""

import numpy as np

from memviz.core.topology import NOBODY


def replay_order(graph, recomputed):
    """Each operator and whether it runs again: once, when backward first needs what it writes."""
    topology, order, done = graph.topology, [], set()

    def make_again(tensors):
        for writer in (topology.producers[each] for each in tensors):
            if 0 <= writer < len(recomputed) and recomputed[writer] and writer not in done:
                done.add(writer)
                make_again(graph.operators[writer].inputs)
                order.append((writer, True))

    for position, operator in enumerate(graph.operators):
        if position >= len(recomputed):
            make_again(operator.unpacks + operator.reads + operator.holds)
        order.append((position, False))
    return order


def assert_memory_serves(graph, recomputed, timeline):
    """Every read finds its value, and no buffer stays a step longer than the last that needs it."""
    topology, steps, buffers = graph.topology, timeline.steps, timeline.buffers
    born = {
        pair: row for row, pair in enumerate(zip(buffers.starts, buffers.names.codes, strict=True))
    }
    copies = {tensor for operator in topology.forward for tensor in operator.copies}
    in_block, row_of, needed_until = {}, {}, buffers.starts + 1

    def find(tensor, from_second_run, step):
        writer = topology.producers[tensor]
        again = from_second_run and 0 <= writer < len(recomputed) and bool(recomputed[writer])
        row = row_of[tensor, again and tensor not in copies]
        assert in_block[buffers.blocks[row]] == row, "another value has taken its place"
        needed_until[row] = step + 1
        return row

    for step, (position, again) in enumerate(zip(steps.names.codes, steps.again, strict=True)):
        operator, owner = graph.operators[position], graph.operators[position].gradient_of
        if topology.recomputation == "replay":
            second = again or position >= len(recomputed)
        else:
            second = again or (owner != NOBODY and recomputed[owner])
        used = operator.reads + (operator.copies if again else operator.holds)
        read = {each: find(each, second, step) for each in used if topology.transient[each]}
        for tensor in (each for each in operator.writes if topology.transient[each]):
            if (row := born.pop((step, tensor), None)) is not None:
                assert graph.nbytes[tensor] == buffers.nbytes[row]
                assert buffers.nbytes[row] <= timeline.blocks.nbytes[buffers.blocks[row]]
                if (before := in_block.get(buffers.blocks[row])) in read.values():
                    pairs = [
                        (operator.inputs[r.input], operator.outputs[r.output])
                        for r in operator.reuses
                    ]
                    assert any(read.get(a) == before and b == tensor for a, b in pairs)
                    needed_until[before] = step
                in_block[buffers.blocks[row]] = row_of[tensor, bool(again)] = row
            elif tensor not in copies:  # those are made only for a second run
                [view] = [
                    r for r in operator.reuses if r.view and operator.outputs[r.output] == tensor
                ]
                row_of[tensor, bool(again)] = read[operator.inputs[view.input]]
    for tensor in (each for each in topology.results if topology.transient[each]):
        find(tensor, False, len(steps) - 1)
    assert not born, "a buffer belongs to no step"
    np.testing.assert_array_equal(buffers.ends, needed_until)
