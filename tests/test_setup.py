"""One Setup: its defaults, its words, and how plans carry it. All on the zoo's saved graphs."""

import json
import re
from functools import reduce
from pathlib import Path

import pytest
from command import answer, run

import memviz as mv
from memviz.core.setup import Setup
from memviz.sizing.capacity import Capacity

LINE = "Assumed: AdamW, the output kept until the step ends, float16 autocast; on T4, PyTorch 2."


@pytest.fixture(scope="module")
def gpt2():
    return mv.zoo.graph("torch:gpt2")


def allocated(graph, plan=None):
    return mv.simulate(graph, plan).iteration.allocated_bytes


def test_every_caller_gives_one_figure_and_says_what_it_assumes(gpt2):
    fit = mv.fit(gpt2, "T4", plan=mv.Plan())
    graph = gpt2.at(batch=fit.batch)
    sweep, explorer = mv.sweep.batch(gpt2, [fit.batch]), mv.explore(graph)
    report = answer("report", "torch:gpt2", "--batch", fit.batch)
    figures = {
        fit.profile.iteration.allocated_bytes,
        sweep["allocated_bytes"][0],
        explorer.profile.iteration.allocated_bytes,
        report["allocated_bytes"],
    }
    assert figures == {allocated(graph)}
    logits = fit.batch * 1024 * 50257 * 2
    assert allocated(graph) - allocated(graph.at(keep_output=False)) == pytest.approx(logits, 0.01)
    answers = [fit, fit.profile, fit.profile.iteration, sweep, mv.compare(gpt2, "quick")]
    texts = [*map(repr, answers), fit._repr_html_(), sweep._repr_html_(), report["assumed"]]
    for text in (*texts, explorer.canvas.frame["above"], run("report", "torch:gpt2").stdout):
        assert text.count(LINE) == 1


def test_each_part_of_a_setup_shows_in_its_words():
    usual = Setup(device="cuda", gpu="T4", traced_for="T4", version="2.14.1")
    others = {
        "optimizer": "sgd",
        "master_weights": True,
        "keep_output": False,
        "accumulate": True,
        "autocast": "bfloat16",
        "padded": True,
        "sharding": "ddp",
        "device": "cpu",
        "gpu": "V100-16GB",
        "expandable_segments": True,
        "version": "2.11.0",
    }
    fields = {name: getattr(usual, name) for name in usual.__struct_fields__}
    lines = {Setup(**fields | {name: each}).in_words("torch") for name, each in others.items()}
    assert len(lines - {usual.in_words("torch")}) == len(others)


def test_a_plan_brings_what_was_chosen_for_it_to_every_call(gpt2, tmp_path):
    chosen = gpt2.at(batch=3, length=512, optimizer="momentum", keep_output=False, cards=2)
    mv.module_plan(chosen).save(path := tmp_path / "plan.json")
    expected = mv.simulate(chosen, path)
    assert mv.Plan.load(path).setting.setup == chosen.setup
    assert (
        allocated(gpt2, path) == expected.iteration.allocated_bytes != allocated(gpt2.at(batch=3))
    )
    assert mv.explore(gpt2, plan=path).profile.total_bytes == expected.total_bytes
    assert answer("report", "torch:gpt2", "--plan", path)["total_bytes"] == expected.total_bytes
    assert mv.sweep.batch(gpt2, [3], path)["total_bytes"][0] == expected.total_bytes
    assert mv.fit(gpt2, "T4", plan=path).graph.setup == chosen.setup
    assert mv.layers(gpt2, path).equals(mv.layers(chosen, path))
    assert mv.to_checkpoint_code(gpt2, path) == mv.to_checkpoint_code(chosen, path)
    assert mv.edit_plan(gpt2, path).setting == chosen.setting


def test_what_is_stated_comes_before_what_a_plan_brings(gpt2):
    plan = mv.module_plan(gpt2.at(batch=3, optimizer="sgd", cards=2))
    graph = mv.simulate(gpt2.at(batch=gpt2.batch, sharding="none"), plan).graph
    assert (graph.batch, graph.cards, graph.setup.optimizer) == (gpt2.batch, 1, "sgd")


@pytest.mark.parametrize(
    ("stated", "planned", "expected"),
    [
        ([{"cards": 8}], [{"sharding": "ddp", "cards": 4}], ("ddp", 8)),
        ([], [{"cards": 4}, {"sharding": "none"}], ("none", 1)),
        ([], [{"sharding": "none"}, {"cards": 4}], ("fsdp", 4)),
    ],
)
def test_a_plans_engine_and_its_cards_stay_of_a_piece(gpt2, stated, planned, expected):
    def changed(changes):
        return reduce(lambda graph, each: graph.at(**each), changes, gpt2)

    graph = changed(stated).as_planned(changed(planned).plan_for(gpt2.select(())))
    assert (graph.sharding, graph.cards) == expected


def test_plans_that_are_made_from_a_plan_keep_its_setting(gpt2):
    plan = mv.stage_plan(gpt2.at(batch=3, optimizer="sgd"), [1, 0, 0, 0])
    assert gpt2.adopt(plan).setting == mv.stage_plan(gpt2, {}, plan).setting == plan.setting


@pytest.mark.parametrize("option", [{"autocast": "none"}, {"training": False}, {"quantize": "nf4"}])
def test_what_only_a_trace_can_change_is_never_taken_in_silence(gpt2, option):
    with pytest.raises(mv.UsageError, match="needs the model itself"):
        gpt2.at(**option)


def test_an_earlier_graph_says_the_loop_that_it_was_traced_in():
    graph = mv.Graph.load(Path(__file__).parent / "samples" / "torch-graph-4.json.gz")
    assert "accumulated gradients" in graph.assumed and "float16 autocast" in graph.assumed


def test_a_fits_plan_is_at_the_size_that_it_found(resnet50):
    fit = mv.fit(resnet50, "4GiB", effort="quick")
    assert mv.simulate(resnet50, fit.plan).graph.batch == fit.planned_batch > resnet50.batch
    assert mv.explore(resnet50, plan=fit.plan).exploration.scene.verdict.fits


def test_the_explorers_python_repeats_what_a_plan_has_brought(resnet50):
    plan = mv.search_plan(resnet50.at(batch=5, optimizer="adam"), effort="quick")
    explorer = mv.explore("resnet-50", plan=plan, folder=".")
    explorer._sources.variables = namespace = {"saved": plan}
    explorer.controls.batch.value = resnet50.batch
    exec(explorer.python(), namespace)
    assert namespace["profile"].total_bytes == explorer.profile.total_bytes
    assert explorer.profile.graph.setup.optimizer == "adam"


def test_a_card_of_another_generation_gets_no_verdict_from_this_trace(gpt2):
    renamed = gpt2.at(name="mine")  # so that nothing can trace it again
    sweep = mv.sweep.batch(renamed, [1, 2])
    for ask in (
        lambda card: mv.fit(renamed, card, plan=mv.Plan()),
        lambda card: mv.sweep.batch(renamed, [1], capacity=card),
        lambda card: mv.plot.timeline(renamed, capacity=card),
        lambda card: mv.plot.sweep(sweep, capacity=card),
        lambda card: mv.explore(renamed, capacity=card),
    ):
        ask("V100-16GB")
        with pytest.raises(mv.UsageError, match="gpu='H100"):
            ask("H100")
    assert "on V100-16GB (traced for T4)" in repr(mv.fit(renamed, "V100-16GB", plan=mv.Plan()))
    explorer = mv.explore(renamed, capacity="T4")
    explorer.controls.capacity.value = "A100-80GB"
    assert explorer.controls.capacity.value == "T4"
    assert (
        "Trace the model itself" in explorer.controls.note_under(explorer.controls.capacity).value
    )


def test_a_saved_plan_opens_without_the_verdict_that_a_cpu_graph_cannot_give():
    samples = Path(__file__).parent / "samples"
    explorer = mv.explore(samples / "graph-3.json", plan=samples / "plan-3.json")
    assert (explorer.profile.graph.batch, explorer.exploration.scene.verdict) == (128, None)
    assert "with gpu='T4'" in " ".join(explorer.exploration.remarks())


def test_every_length_below_the_longest_fits():
    lora = mv.zoo.graph("torch:llama-3-8b-lora")
    plan, card = mv.search_plan(lora, effort="quick"), Capacity.of("RTX 4090")
    longest = mv.fit(lora, "RTX 4090", grow="length", plan=plan).planned_length

    def verdict(length):
        return card.verdict(mv.simulate(lora.at(length=length, gpu="4090"), plan))

    assert all(verdict(length).fits for length in range(longest, longest * 7 // 8, -11))
    assert not verdict(longest + 1).fits
    # Longer ones fit too, where the full card takes back its cache. Every caller counts that.
    longer = [each for each in map(verdict, range(longest, longest + 300, 20)[1:]) if each.fits]
    assert any(each.profile.iteration_within(None).reserved_bytes > each.room for each in longer)
    assert all(each.profile.iteration.reserved_bytes == each.needed_bytes for each in longer)


@pytest.mark.parametrize("name", ["RTX 3080", "T4"])
def test_a_graph_of_version_4_keeps_its_setup(tmp_path, name):
    document = json.loads((Path(__file__).parent / "samples" / "graph-4.json").read_text())
    document["graph"] |= {"gpu": name, "optimizer": "sgd", "keep_output": None}
    (path := tmp_path / "graph.json").write_text(json.dumps(document))
    setup = mv.Graph.load(path).setup
    assert (setup.optimizer, setup.keep_output) == ("sgd", False)
    assert Capacity.of(setup.gpu).card.mib == {"RTX 3080": 10240, "T4": 15360}[name]


def test_the_changelog_begins_with_this_version():
    changelog = (Path(__file__).parents[1] / "CHANGELOG.md").read_text()
    assert mv.__version__ == re.search(r"## (\S+)", changelog)[1]


def test_private_names_of_pytorch_stand_in_one_file():
    folder = Path(mv.__file__).parent / "frameworks" / "torch"
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\S* import _")
    exported = {"header", "exported", "checksums", "segment_weights"}
    users = {each.stem for each in folder.rglob("*.py") if private.search(each.read_text())}
    assert users == {"private"} | exported
