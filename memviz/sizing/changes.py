"""The changes that save memory: where each applies, what it costs, and what the user must write."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from memviz.core.graph import Graph
from memviz.core.optimizers import ADAMW_8_BIT, FUSED_ADAMW
from memviz.core.plan import Plan
from memviz.core.setup import TORCH, TRAINER
from memviz.core.sharding import DDP, FSDP
from memviz.core.topology import Role
from memviz.core.ways import Way
from memviz.simulation.logits import scores_over_many_classes
from memviz.simulation.profile import simulate, time_in_words
from memviz.support.units import ITEM_BYTES

_RANK = 16
_ADAPTERS = f"model = peft.get_peft_model(model, peft.LoraConfig(r={_RANK}{{}}))"
_OWN_FOUR_BITS = 'bitsandbytes.nn.Linear4bit(..., quant_type="nf4") in place of each nn.Linear'
_WHOLE_EMBEDDINGS = (
    '; GlobalOptimManager.get_instance().register_module_override(embedding, "weight", '
    '{"optim_bits": 32})'
)
_OWN_CHUNKS = "F.linear_cross_entropy(hidden, head.weight, labels, options=...)"
_FOUR_BITS = (
    "from_pretrained(..., quantization_config=BitsAndBytesConfig(load_in_4bit=True, "
    'bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=torch.{}))'
)


def _line(graph: Graph, plain: str, of_trainer: str) -> str:
    return of_trainer if graph.setup.loop == TRAINER else plain


def _is_of_transformers(graph: Graph) -> bool:
    return bool(graph.positions or graph.setup.loop == TRAINER)


def _has_plain_adam(graph: Graph) -> bool:
    """A traced one of that name may have a third moment, or 8 bits."""
    if graph.setup.optimizer.lower() not in ("adam", "adamw", FUSED_ADAMW):
        return False
    usual = graph.at(optimizer="adamw").resident["optimizer state"]
    return math.isclose(graph.resident["optimizer state"], usual, rel_tol=0.01)


def _has_batch_statistics(graph: Graph) -> bool:
    """InstanceNorm runs BatchNorm's kernel too, on a batch of one with more channels."""
    norms = (each for each in graph.topology.forward if each.kind == "batch_norm")
    return any(graph.type_of(e.outputs[0]).shape[0] > 1 or graph.batch == 1 for e in norms)


def _weighed(graph: Graph, parts: int) -> str:
    """A mean over tokens is not the mean of its parts' means, where padding differs."""
    return "(loss * its_labels / all_labels)" if graph.length else f"(loss / {parts})"


def free(graph: Graph) -> Iterator[Way]:
    """They cost next to nothing."""
    setup, on_a_card = graph.setup, graph.device == "cuda"
    if setup.keep_output and graph.topology.outputs:
        line = "del output  # before loss.backward()"
        yield Way("letting go of the output", "none", line, True, {"keep_output": False})
    if on_a_card and setup.optimizer != FUSED_ADAMW and _has_plain_adam(graph):
        kind = "AdamW" if setup.optimizer.lower() == "adamw" else "Adam"
        line = _line(graph, f"torch.optim.{kind}(..., fused=True)", f'optim="{FUSED_ADAMW}"')
        yield Way("a fused optimizer", "none", line, True, {"optimizer": FUSED_ADAMW})
    if on_a_card and not setup.expandable_segments:
        line = "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
        yield Way("expandable segments", "none", line, True, {"expandable_segments": True})
    if setup.eval_samples:
        line = _line(graph, "outputs.append(output.cpu())", "eval_accumulation_steps=1")
        yield Way("gathering on the CPU", "a slower evaluation", line, True, {"eval_samples": 0})
    if setup.eval_batch > 1:
        line = _line(graph, "DataLoader(..., batch_size=1)", "per_device_eval_batch_size=1")
        yield Way("evaluating one by one", "a slower evaluation", line, True, {"eval_batch": 1})


def chunked(graph: Graph) -> Iterator[Way]:
    if graph.framework == TORCH and graph.length and scores_over_many_classes(graph):
        line = "model = mv.chunk_loss(model)" if _is_of_transformers(graph) else _OWN_CHUNKS
        yield Way(
            "a chunked loss",
            "the last layer runs twice, and training gives no logits",
            line,
            True,
            {"chunked_loss": True},
        )


def smaller_batch(graph: Graph, batch: int) -> Way:
    """BatchNorm's statistics are those of one pass, so with it accumulating is not the same."""
    passes = graph.batch // batch
    price = f"{passes} times the passes, at batch {batch}"
    if graph.framework != TORCH or not graph.training:
        line = f"batch_size={batch}"
        return Way("a smaller batch", price, line, not graph.training, {"batch": batch})
    has_statistics = _has_batch_statistics(graph)
    steps = f"{passes} * ..." if graph.setup.accumulate else passes
    line = _line(
        graph,
        f"batch_size={batch}; {_weighed(graph, passes)}.backward(), and step after {passes}",
        f"per_device_train_batch_size={batch}, gradient_accumulation_steps={steps}",
    )
    price += ", from which BatchNorm takes its statistics" * has_statistics
    options = {"batch": batch, "accumulate": True}
    return Way("a smaller batch with accumulation", price, line, not has_statistics, options)


def planned(graph: Graph, plan: Plan) -> Way:
    price = time_in_words(simulate(graph, plan))
    if not plan.segments:
        return Way("a plan", price, "model = mv.apply(model, plan)", True, plan=plan)
    line = _line(graph, "mv.to_checkpoint_code(graph, plan, ...)", "gradient_checkpointing=True")
    return Way("a checkpoint on every block", price, line, True, plan=plan)


def more_cards(graph: Graph, cards: int) -> Way:
    """They share the batch, as far as it goes."""
    total = graph.batch * graph.cards
    batch = graph.batch if graph.fixed_batch else -(-total // cards)
    is_same = batch * cards == total and not _has_batch_statistics(graph)
    price = f"{cards} cards, at batch {batch} each"
    price += f", and so {batch * cards} in all" * (batch * cards != total)
    line = f"torchrun --nproc-per-node {cards}; " + _line(
        graph,
        f"batch_size={batch}; fully_shard(block) for each block, then fully_shard(model)"
        + f"; {cards} * {_weighed(graph, cards)}" * bool(graph.length),
        f'fsdp=True, fsdp_config={{"version": 2}}, per_device_train_batch_size={batch}',
    )
    options = {"sharding": FSDP, "cards": cards, "batch": batch}
    return Way("more cards", price, line, is_same, options)


def numerical(graph: Graph) -> Iterator[tuple[Way, float]]:
    """Those that change training, the mildest first. Each comes with the least that it can take."""
    if graph.framework != TORCH or not graph.training:
        return
    setup, resident, weights = graph.setup, graph.resident_bytes, graph.resident["weights"]
    own = graph.topology.by_role[Role.PARAMETER].tolist()
    is_quantized = any(ITEM_BYTES[graph.type_of(at).dtype] == 1 for at in own)
    is_adapted = any("lora_" in graph.tensors[at].name for at in own)
    kinds = [each.kind for each in graph.topology.forward]
    is_wide = graph.dtype == "float32" and not is_quantized
    has_bfloat16 = graph.device != "cuda" or (setup.capability or (8, 0)) >= (8, 0)
    if is_wide and not setup.autocast:
        dtype, flag = ("bfloat16", "bf16") if has_bfloat16 else ("float16", "fp16")
        line = f'with torch.autocast("{graph.device}", torch.{dtype}): ...'
        line += "" if has_bfloat16 else "; and a torch.amp.GradScaler"
        price, line = f"feature maps in {dtype}", _line(graph, line, f"{flag}=True")
        yield Way("mixed precision", price, line, False, {"autocast": dtype}), resident
    if graph.device == "cuda" and not setup.master_weights and _has_plain_adam(graph):
        has_tables = "embedding" in kinds
        line = "bitsandbytes.optim.AdamW8bit(...)" + _WHOLE_EMBEDDINGS * has_tables
        line = _line(graph, line, f'optim="{ADAMW_8_BIT}"')
        options: dict[str, Any] = {"optimizer": ADAMW_8_BIT}
        yield Way("an 8-bit optimizer", "its moments in 8 bits", line, False, options), weights
    if is_wide and has_bfloat16:
        price = "weights and updates in bfloat16, which loses small ones"
        line = _line(
            graph,
            "model.bfloat16(), and any inputs of floats too",
            'from_pretrained(..., dtype="bfloat16")',
        )
        options = {"dtype": "bfloat16", "autocast": "none"}
        yield Way("bfloat16", price, line, False, options), weights / 2
    if {"mm", "addmm"}.isdisjoint(kinds[:-8]):
        return  # a last linear layer is nothing to adapt
    price = f"only adapters of rank {_RANK} are trained"
    is_theirs = _is_of_transformers(graph)
    adapters = _ADAPTERS.format("" if is_theirs else ', target_modules="all-linear"')
    if not is_adapted and setup.sharding != DDP:
        yield Way("LoRA", price, adapters, False, {"lora": _RANK}), weights
    if not is_quantized and graph.device == "cuda" and setup.sharding != FSDP:
        price = "frozen weights in 4 bits" + f", and {price}" * (not is_adapted)
        line = _FOUR_BITS.format(graph.dtype) if is_theirs else _OWN_FOUR_BITS
        line += f"; {adapters}" * (not is_adapted)
        options = {"quantize": "nf4"} | ({} if is_adapted else {"lora": _RANK})
        yield Way("QLoRA", price, line, False, options), graph.parameters / 2


def with_its_layers(way: Way, graph: Graph) -> Way:
    """peft knows where to put adapters only in some models, so the line names what was traced."""
    names = (each.name for each in graph.tensors if each.role is Role.PARAMETER)
    layers = sorted({found[1] for each in names if (found := re.search(r"(\w+)\.lora_A", each))})
    change = way.change.replace(f"r={_RANK})", f"r={_RANK}, target_modules={layers})")
    return replace(way, change=change)


def together(ways: Sequence[Way]) -> Way:
    """Later ones replace the options of earlier ones."""
    prices = dict.fromkeys(each.price for each in ways if each.price != "none")
    return Way(
        " + ".join(each.name for each in ways),
        "; ".join(prices) or "none",
        "; ".join(
            each.change.partition("  #")[0] if len(ways) > 1 else each.change for each in ways
        ),
        all(each.keeps_training for each in ways),
        {name: value for each in ways for name, value in each.options.items()},
        next((each.plan for each in ways if each.plan), None),
    )
