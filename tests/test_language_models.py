"""The saved 8B graphs against arithmetic, and sizing along their length and their cards."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import memviz as mv
from memviz.core.growth import exact_law, value_of
from memviz.sizing.axes import last_true

WIDTH, KEYS, HIDDEN, WORDS, LAYERS = 4096, 1024, 14336, 128256, 32
BLOCK = WIDTH * (2 * WIDTH + 2 * KEYS + 3 * HIDDEN + 2)
WEIGHTS = LAYERS * BLOCK + WIDTH * (2 * WORDS + 1)
ADAPTERS = LAYERS * 16 * (3 * WIDTH + KEYS)
CARD = "A100-80GB"


@pytest.fixture(scope="module")
def full():
    return mv.zoo.graph("torch:llama-3-8b")


@pytest.fixture(scope="module")
def lora():
    return mv.zoo.graph("torch:llama-3-8b-lora")


def test_weights_and_state_are_what_the_config_gives(full, lora):
    assert (full.parameters, lora.parameters) == (WEIGHTS, WEIGHTS + ADAPTERS)
    for graph, weights, state in (
        (full, 2 * WEIGHTS, 4 * WEIGHTS),
        (lora, 2 * WEIGHTS + 4 * ADAPTERS, 8 * ADAPTERS),
        (full.at(master_weights=True, cards=8), 4 * WEIGHTS / 8, 8 * WEIGHTS / 8),
    ):
        assert graph.resident["weights"] == pytest.approx(weights, rel=1e-5)
        assert graph.resident["optimizer state"] == pytest.approx(state, rel=1e-3)


@pytest.mark.parametrize(("batch", "length"), [(1, 4096), (3, 10_000)])
def test_checkpointed_lora_holds_three_logits_and_each_blocks_input(lora, batch, length):
    profile = mv.simulate(lora.at(batch=batch, length=length), mv.module_plan(lora))
    a_token = 3 * 4 * WORDS + 2 * WIDTH * LAYERS + 4 * WIDTH
    assert profile.peak_bytes == pytest.approx(batch * length * a_token, rel=0.01)


def test_the_longest_sequence_fits_in_a_sweep_and_the_next_does_not(lora):
    fit = mv.fit(lora, CARD, grow="length", plan=mv.module_plan(lora).as_applied())
    assert fit.planned_length > 3 * fit.length > 3 * 4096
    assert "logits" in repr(fit)
    room = fit.capacity.verdict(fit.profile).room
    for plan, longest in ((mv.Plan(), fit.length), (fit.plan, fit.planned_length)):
        table = mv.sweep.length(lora, [longest, longest + 1], plan, capacity=CARD)
        assert (table["reserved_bytes"] <= room).tolist() == [True, False]


def test_the_fewest_cards_and_their_controls(full):
    mixed = full.at(master_weights=True)
    fit = mv.fit(mixed, CARD, sharding="fsdp", plan=mv.Plan())
    assert "sharding unconfirmed" in repr(fit)
    table = mv.sweep.cards(mixed, [fit.cards - 1, fit.cards], capacity=CARD)
    assert (table["reserved_bytes"] <= fit.capacity.verdict(fit.profile).room).tolist() == [
        False,
        True,
    ]

    explorer = mv.explore(mixed)
    explorer.controls.cards.value, explorer.controls.length.value = 4, 1000
    assert explorer.controls.sharding.value == "fsdp"
    expected = mv.simulate(mixed.at(cards=4, length=1000)).iteration
    assert explorer.exploration.scene.timeline.allocated_bytes == expected.allocated_bytes
    again = mv.explore(mixed, plan=explorer.plan).profile.graph
    assert (again.cards, again.sharding, again.length) == (4, "fsdp", 1000)


def test_checkpoints_are_exported_without_pytorch(lora):
    code = mv.to_checkpoint_code(lora, mv.module_plan(lora, keep="*.up_proj"))
    compile(code, "checkpoints.py", "exec")
    assert code.count("model.layers.") == 2 * LAYERS


def test_an_image_model_has_no_length_and_no_shards(resnet50):
    with pytest.raises(mv.UsageError, match="no length to grow"):
        mv.fit(resnet50, CARD, grow="length")
    with pytest.raises(mv.UsageError, match="Sharding is PyTorch's"):
        resnet50.at(cards=2)


@given(st.integers(0, 5000), st.integers(1, 6000), st.integers(1, 300))
def test_the_last_that_holds_is_found_from_any_guess(last, guess, stride):
    assert last_true(lambda number: number <= last, guess, stride) == last


@given(st.integers(1, 64), st.integers(0, 2), st.booleans(), st.integers(-1, 9))
def test_three_points_give_a_dimensions_law(factor, power, per_sample, offset):
    def dimension(batch, length):
        return factor * length**power * (batch if per_sample else 1) + offset

    points = ((2, 100), (3, 20), (4, 131_060))
    law = exact_law(points, tuple(dimension(*point) for point in points))
    assert value_of(law, 7, 777) == dimension(7, 777)


@pytest.mark.slow
def test_fit_says_whether_its_plan_can_be_exported_and_has_one_that_can():
    fit = mv.fit(mv.zoo.graph("torch:llama-3-8b-lora"), "40GiB", effort="quick")
    at_its_batch = fit.profile.given
    assert "def add_checkpoints" in mv.to_checkpoint_code(at_its_batch, fit.exportable_plan)
    if fit.exportable_plan is fit.plan:
        assert "or exported" in repr(fit)
    else:
        reach = mv.fit(fit.graph, "40GiB", plan=fit.exportable_plan).planned_batch
        assert f"`exportable_plan` can, and reaches batch {reach}." in repr(fit)
