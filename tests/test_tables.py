"""Stages, and the tables of layers."""

import math
import re

import pytest
from networks import mlp, sym

import memviz as mv
from memviz.core.cuts import flow


def first_layers(graph):
    return [graph.operators[stage.operators[0]].name for stage in mv.stages(graph)]


def test_a_resnet_has_its_four_stages_by_name_or_by_resolution(resnet50, tmp_path):
    symbol, inputs = mv.zoo.build("resnet-50")
    (path := tmp_path / "bare.json").write_text(
        re.sub(r'"(stage\w+)"', lambda m: f'"x{abs(hash(m[1]))}"', symbol.tojson()).replace(
            "mirror_stage", "other"
        )
    )
    assert first_layers(resnet50) == [
        "stem_conv",
        *(f"stage{n}_block1_shortcut_conv" for n in (2, 3, 4)),
    ]
    assert [s.operators for s in mv.stages(mv.trace(path, inputs))] == [
        s.operators for s in mv.stages(resnet50)
    ]


def test_stages_of_equal_bytes_or_as_the_user_names_them(resnet50):
    sizes = mv.layers(mv.zoo.graph("lstm-64"), by="stage")["bytes"]
    assert sizes.max() < 1.05 * sizes.min()
    named = resnet50.staged({"early": "stem*", "late": "stage3*"})
    assert mv.layers(named, by="stage").index.tolist() == ["early", "late"]
    assert first_layers(named)[1] == "stage3_block1_shortcut_conv"


@pytest.mark.parametrize("name", ["resnet-50", "aognet-cifar", "lstm-64", "gluon:densenet121"])
def test_nothing_passes_a_cut_but_through_its_tensors(name):
    graph = mv.zoo.graph(name)
    for cut in flow(graph).cuts[::7]:
        read_later = {t for each in graph.topology.forward[cut + 1 :] for t in each.reads}
        writers = {graph.topology.producers[t] for t in read_later} & set(range(cut + 1))
        assert writers == set(flow(graph).writers([cut]).nonzero()[0])
        assert len(writers) <= {"resnet-50": 1, "lstm-64": 8}.get(name, 16)


def test_layers_agree_with_mxnets_inference_and_with_arithmetic(small):
    symbol, inputs, graph = small
    internals, table = symbol.get_internals(), mv.layers(graph).set_index("layer")
    shapes = dict(zip(internals.list_outputs(), internals.infer_shape(**inputs)[1], strict=True))
    assert [shapes[f"{name}_output"] for name in table.index] == table["shape"].tolist()
    weights = [
        math.prod(shapes[name])
        for name in symbol.list_arguments()
        if name not in ("data", "softmax_label")
    ]
    assert table["parameters"].sum() == graph.parameters == sum(weights)
    stem = table.loc["stem_conv"]
    assert (stem["bytes"], stem["flops"]) == (
        4 * 4 * 8 * 32 * 32,
        2 * (4 * 8 * 32 * 32) * (3 * 7 * 7),
    )
    assert mv.layers(graph, by="stage")["bytes"].sum() == table["bytes"].sum()


def test_kept_says_what_backward_needs_and_who_needs_it():
    graph = mv.trace(mlp(lambda x: sym.exp(x * 2, name="exp")), {"data": (4, 8)})
    table = mv.layers(graph)
    assert table["kept"].tolist() == [False, False, True, False, True]
    assert table["needed_by"].tolist()[2] == "exp, dense0"
    assert not mv.layers(graph, mv.edit_plan(graph, mv.Plan(), drop="exp"))["kept"][2]


def test_tables_hold_exact_bytes_and_show_units(resnet50):
    table = mv.layers(resnet50).head(1)
    assert table["bytes"][0] == 102_760_448
    assert "98.00 MiB" in repr(table)
    assert "98.00 MiB" in table._repr_html_()
