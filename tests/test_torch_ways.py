"""Each way out against a loop that really takes it, on a card or on the stand-in for one."""

import gc
from contextlib import contextmanager, nullcontext

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import rnn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch_networks import measured_peak

import memviz as mv
from memviz.support.cards import STAND_IN_MARK

pytestmark = [pytest.mark.cuda, pytest.mark.any_card]

BATCH, LENGTH, GIB = 8, 1024, 1 << 30
CONFIG = transformers.LlamaConfig(
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=3,
    num_attention_heads=16,
    vocab_size=32000,
    use_cache=False,
)


def card():
    return torch.cuda.get_device_name().removesuffix(STAND_IN_MARK)


def llama(device):
    with torch.device(device):
        return transformers.LlamaForCausalLM(CONFIG).train()


def tokens(batch, device="cpu"):
    ids = torch.ones(batch, LENGTH, dtype=torch.int64, device=device)
    return {"input_ids": ids, "labels": ids}


@contextmanager
def fresh_card(room=None, expandable=False):
    def clear():
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()

    clear()
    torch.cuda.reset_peak_memory_stats()
    whole = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(room / whole if room else 1.0)
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{expandable}")
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
        clear()


def changed(options, plan):
    model = llama("cuda" if options.keys().isdisjoint({"dtype", "quantize"}) else "meta")
    if options.get("dtype"):
        model = model.bfloat16().to_empty(device="cuda")
    if kind := options.get("quantize"):
        settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        config = transformers.BitsAndBytesConfig(kind == "int8", kind == "nf4", **settings)
        transformers.integrations.replace_with_bnb_linear(model, ["lm_head"], config)
        for layer in model.modules():
            if not hasattr(layer, "source_cls"):
                layer.to_empty(device="cpu", recurse=False)
            else:
                weight = layer.weight
                layer.weight = type(weight)(torch.empty(weight.shape), False)
                vars(layer.weight).update(vars(weight))
        model.cuda()
        setattr(model, f"is_loaded_in_{4 if kind == 'nf4' else 8}bit", True)
        torch.cuda.empty_cache()
    if options.get("chunked_loss"):
        model = mv.chunk_loss(model)
    if options.get("lora"):
        model = peft.get_peft_model(model, peft.LoraConfig(r=options["lora"]))
    if cards := options.get("cards"):
        torch.distributed.init_process_group("fake", rank=0, world_size=cards, store=FakeStore())
        mesh = torch.distributed.init_device_mesh("cuda", (cards,))
        model = llama("meta")
        torch.cuda.empty_cache()
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh)
        model.to_empty(device="cuda")
    if plan and plan.segments:
        model.gradient_checkpointing_enable()
    elif plan:
        model = mv.apply(model, plan)
    return model


def optimizer_for(model, name):
    if name != "adamw_bnb_8bit":
        return torch.optim.AdamW(model.parameters(), fused=name == "adamw_torch_fused" or None)
    import bitsandbytes

    optimizer = bitsandbytes.optim.AdamW8bit(model.parameters())
    optimizer.mng.pid2config[id(model.get_input_embeddings().weight)] = {"optim_bits": 32}
    return optimizer


def rehearsed(options, plan=None, room=None):
    """The most that two updates allocate and reserve."""
    with fresh_card(room, options.get("expandable_segments", False)):
        model, batch = changed(options, plan), options.get("batch", BATCH)
        torch.cuda.reset_peak_memory_stats()
        inputs, optimizer = tokens(batch, "cuda"), optimizer_for(model, options.get("optimizer"))
        is_mixed = options.get("autocast", "none") != "none"
        for _ in range(2):
            optimizer.zero_grad()
            for _ in range(2 if options.get("accumulate") else 1):
                output = loss = None
                with torch.autocast("cuda", torch.bfloat16) if is_mixed else nullcontext():
                    output = model(**inputs)
                loss, output = output.loss, output if options.get("keep_output", True) else None
                loss.backward()
            optimizer.step()
        del model, inputs, optimizer, output, loss
        return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def test_every_figure_of_the_table_holds():
    room = 6 * GIB
    ways = mv.ways_out(llama("meta"), room, inputs=tokens(BATCH), gpu=card())
    assert len(ways.rows) >= 11 and " + " in ways.cheapest.name and ways.cheapest.keeps_training
    errors = {}
    for way in ways.rows:
        _, reserved = rehearsed(way.options, way.plan, room if way.fits else None)
        errors[way.name] = round(way.reserved_bytes / reserved - 1, 4)
    assert errors == pytest.approx(dict.fromkeys(errors, 0), abs=0.03)


def test_weights_in_8_bits_are_followed_to_another_batch():
    options = {"quantize": "int8", "lora": 8}
    graph = mv.trace(llama("meta"), tokens(2), gpu=card(), **options).at(batch=BATCH)
    for plan in (mv.Plan(), mv.search_plan(graph, effort="quick")):
        predicted = mv.simulate(graph, plan).iteration
        real = rehearsed(options, plan if plan.recomputed else None)
        assert (predicted.allocated_bytes, predicted.reserved_bytes) == pytest.approx(
            real, rel=0.03
        )


@pytest.mark.parametrize(("samples", "autocast"), [(40, None), (22, "bfloat16")])
def test_an_evaluation_takes_what_trainers_own_does(samples, autocast, tmp_path):
    config = transformers.LlamaConfig(**CONFIG.to_dict() | {"num_hidden_layers": 1})
    config.save_pretrained(tmp_path)
    options = {"batch": 1, "length": 256, "gpu": card(), "autocast": autocast}
    graph = mv.trace(tmp_path, eval_batch=2, **options).at(eval_batch=4, eval_samples=samples)
    predicted = mv.simulate(graph).iteration
    assert predicted.steps.phases[predicted.peak_step] == "evaluation"
    ids = torch.ones(256, dtype=torch.int64)
    row = {"input_ids": ids, "labels": ids, "attention_mask": torch.arange(256).clamp(max=1)}
    with fresh_card():
        settings = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=1,
            per_device_eval_batch_size=4,
            max_steps=2,
            bf16=bool(autocast),
            save_strategy="no",
            disable_tqdm=True,
        )
        with torch.device("cuda"):
            model = transformers.LlamaForCausalLM(config)
        trainer = transformers.Trainer(model, settings, None, [row] * 2, [row] * samples)
        trainer.compute_metrics = lambda _: {}
        trainer.train(), trainer.evaluate()
        real = torch.cuda.max_memory_allocated()
        trainer.accelerator.state._reset_state(reset_partial_state=True)
        del model, trainer
    assert predicted.allocated_bytes == pytest.approx(real, rel=0.01)
    ways = mv.ways_out(graph, int(0.95 * real))
    assert ways["gathering on the CPU"].change == "eval_accumulation_steps=1"
    assert ways["gathering on the CPU"].fits and ways["LoRA"].fits is None


class Tagger(nn.LSTM):
    def forward(self, words, lengths):
        packed = rnn.pack_padded_sequence(words, lengths, batch_first=True, enforce_sorted=False)
        return rnn.pad_packed_sequence(super().forward(packed)[0], batch_first=True)[0]


@pytest.mark.filterwarnings("ignore::memviz.PredictionWarning")
def test_packed_sequences_take_what_is_predicted_from_their_lengths():
    model, words, lengths = Tagger(64, 256), torch.ones(256, 60, 64), torch.arange(256) % 60 + 1
    graph = mv.trace(model, (words, lengths), gpu=card(), real=True)
    with fresh_card():
        model, words = model.cuda(), words.cuda()
        real = measured_peak(lambda: model(words, lengths).sum().backward(), "cuda")
    assert mv.simulate(graph).peak_bytes == pytest.approx(real, rel=0.03)
