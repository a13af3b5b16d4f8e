"""Quantized weights, adapters, a chunked loss and other people's optimizers."""

import copy
import json

import peft
import pytest
import torch
import transformers
from torch import nn
from torch_networks import measured_peak

import memviz as mv
from memviz.core.optimizers import OF_TRAINER

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
SETTINGS = {"nf4": NF4, "int8": {"load_in_8bit": True}}


def llama(**changes):
    sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 512} | changes
    config = transformers.LlamaConfig(
        num_hidden_layers=2, num_attention_heads=4, use_cache=False, **sizes
    )
    return transformers.LlamaForCausalLM(config).train()


def tokens(batch, length):
    ids = torch.randint(1, 60, (batch, length))
    return {"input_ids": ids, "labels": ids}


def loaded(folder, kind):
    """As transformers and peft really make it."""
    llama().save_pretrained(folder)
    config = transformers.BitsAndBytesConfig(**SETTINGS[kind])
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )
    adapters = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, adapters).train()


def part(graph, name):
    return mv.simulate(graph).iteration.breakdown()["bytes"][name]


def gradients(model, inputs):
    model.zero_grad()
    model(**inputs).loss.backward()
    return [each.grad for each in model.parameters() if each.requires_grad]


@pytest.mark.parametrize("kind", SETTINGS)
def test_quantized_weights_count_once_however_they_are_given_and_train_the_same(kind, tmp_path):
    model, inputs = loaded(tmp_path, kind), tokens(4, 128)
    stored = sum(each.nbytes for each in model.state_dict().values() if torch.is_tensor(each))
    expected, whole = gradients(model, inputs), llama()
    graph, asked = mv.trace(model, inputs), mv.trace(whole, inputs, quantize=kind, lora=8)
    (tmp_path / "config.json").write_text(model.config.to_json_string())
    for each in (graph, asked, mv.trace(tmp_path, lora=8, length=64)):
        assert part(each, "weights") == pytest.approx(stored, rel=0.01)
        assert each.parameters == whole.num_parameters() + 4 * 2 * 8 * 128
    assert all(type(each) is nn.Parameter and not each.is_meta for each in whole.parameters())

    plan = mv.search_plan(asked, effort="quick")
    planned = mv.apply(model, plan)
    assert all(map(torch.equal, gradients(planned, inputs), expected))
    peak = measured_peak(lambda: gradients(planned, inputs))
    assert mv.simulate(graph, plan).peak_bytes == pytest.approx(peak, rel=0.05)
    assert peak < {"nf4": 0.6, "int8": 0.85}[kind] * measured_peak(lambda: gradients(model, inputs))


def test_other_quantizations_are_refused_by_their_name(tmp_path):
    settings = llama().config.to_dict() | {"quantization_config": {"quant_method": "awq"}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(mv.ModelError, match=r"quantized weights.*awq"):
        mv.trace(tmp_path)
    with pytest.raises(mv.UsageError, match="no linear layer"):
        mv.trace(nn.Conv1d(4, 4, 1), (torch.ones(2, 4, 4),), quantize="nf4")


@pytest.mark.parametrize("name", ["adamw_bnb_8bit", "adafactor", "lion_8bit", "rmsprop"])
def test_an_optimizer_by_trainers_name_has_the_state_of_trainers_own(name, tmp_path, monkeypatch):
    import bitsandbytes

    model, inputs, manager = llama(), tokens(2, 16), bitsandbytes.optim.GlobalOptimManager
    monkeypatch.setattr(manager, "_instance", None)
    predicted = part(mv.trace(model, inputs, optimizer=name, gpu="T4"), "optimizer state")
    assert not manager.get_instance().module_weight_config_triple
    settings = transformers.TrainingArguments(tmp_path, optim=name)
    optimizer = transformers.Trainer(model, settings).create_optimizer()
    gradients(model, inputs)
    optimizer.step()
    states = (each for state in optimizer.state.values() for each in state.values())
    real = sum({id(each): each.nbytes for each in states if torch.is_tensor(each)}.values())
    assert predicted == pytest.approx(real, rel=0.02, abs=40_000)  # each is rounded to 512 bytes


def test_trainer_knows_every_name():
    assert set(OF_TRAINER) <= {each.value for each in transformers.training_args.OptimizerNames}


def test_paged_state_is_named_and_not_counted():
    model, inputs = nn.Linear(1024, 1024, bias=False), (torch.ones(2, 1024),)
    with pytest.warns(mv.PredictionWarning, match="2.00 MiB more of state outside"):
        graph = mv.trace(model, inputs, optimizer="paged_adamw_8bit", gpu="T4")
    assert part(graph, "optimizer state") < 64 << 10


def test_a_chunked_loss_trains_the_same_and_still_evaluates():
    model, inputs = llama(vocab_size=8000), tokens(4, 128)
    chunked = mv.chunk_loss(copy.deepcopy(model))
    for options in ({}, {"num_items_in_batch": torch.tensor(999)}):
        both = (gradients(each, inputs | options) for each in (chunked, model))
        torch.testing.assert_close(*both, rtol=1e-3, atol=1e-6)
    peak = measured_peak(lambda: gradients(chunked, inputs))
    graph = mv.trace(model, inputs, chunked_loss=True)
    assert mv.simulate(graph).peak_bytes == pytest.approx(peak, rel=0.03)
    assert peak < 0.6 * measured_peak(lambda: gradients(model, inputs))
    assert chunked(**inputs).logits is None
    assert torch.equal(chunked.eval()(**inputs).logits, model.eval()(**inputs).logits)


def test_logits_that_are_capped_are_not_chunked():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "vocab_size": 64}
    model = transformers.Gemma2ForCausalLM(transformers.Gemma2Config(num_hidden_layers=1, **sizes))
    with pytest.raises(mv.UsageError, match="more with its logits"):
        mv.chunk_loss(model.train())(**tokens(1, 8))


def test_a_chunked_loss_is_summed_in_float32():
    model, inputs = llama().bfloat16(), tokens(8, 128)
    inputs["labels"] = inputs["labels"].masked_fill(inputs["labels"] < 20, -100)
    expected = model(**inputs).loss.item()
    assert mv.chunk_loss(model)(**inputs).loss.item() == pytest.approx(expected, rel=1e-3)


def test_asking_for_adapters_leaves_a_weight_of_any_class_as_it_is():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[0].weight = type("Tagged", (nn.Parameter,), {})(model[0].weight.data)
    graph = mv.trace(model, (torch.ones(2, 8),), lora=4, dtype="bfloat16")
    assert graph.parameters == 2 * (72 + 64)
    assert all(each.requires_grad and each.dtype == torch.float32 for each in model.parameters())


def test_the_explorer_traces_again_with_adapters_and_takes_that_back():
    layers = (torch.nn.Linear(256, 256) for _ in range(4))
    model, x = torch.nn.Sequential(*layers), (torch.ones(8, 256),)
    explorer = mv.explore(model, x)
    explorer.controls.batch.value = 32
    explorer.controls.lora.value = 8
    expected = mv.simulate(mv.trace(model, x, lora=8, batch=32)).total_bytes
    assert (explorer.profile.total_bytes, explorer.controls.lora.value) == (expected, 8)
    explorer._sources.variables = names = {"model": model, "x": x}
    exec(explorer.python(), names)
    assert names["profile"].total_bytes == expected
    explorer._undo.click()
    assert explorer.profile.total_bytes == mv.simulate(mv.trace(model, x, batch=32)).total_bytes
    assert not explorer.controls.lora.value
