"""Every architecture of transformers', at a tiny size: does it trace, grow and train the same?

What trains at all is decided by a real step on the CPU, on the inputs that memviz makes up. The
prediction for another batch and length is held against PyTorch's profiler.
"""

import copy
import gc
import json
import logging
import multiprocessing
import os
import re
import resource
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any

os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO")

import torch
import transformers
import typer
from transformers.models.auto import modeling_auto

import memviz as mv
from benchmarks.common import heading, row
from memviz.frameworks.torch.growth import probes
from memviz.frameworks.torch.growth.sizes import Sizing
from memviz.frameworks.torch.model.losses import default_loss
from memviz.frameworks.torch.named.building import from_config
from memviz.sizing.traces import Traces

SECONDS, MORE_BYTES, MOST_PARAMETERS = 120, 4 << 30, 40_000_000
IN_A_CHILD = 120
TOLERANCE = 0.05
BATCHES, TEXTS = (2, 6), (32, 48)
"""Traced, and then predicted. The text comes after an image's tokens."""
HEADS, EXPERTS, WORDS, WIDTH, SIDE = 2, 4, 512, 64, 64
TASKS = """SEQ_TO_SEQ_CAUSAL_LM SPEECH_SEQ_2_SEQ IMAGE_TEXT_TO_TEXT MULTIMODAL_LM MASKED_LM
    CAUSAL_LM CTC IMAGE_CLASSIFICATION VIDEO_CLASSIFICATION AUDIO_CLASSIFICATION
    SEMANTIC_SEGMENTATION OBJECT_DETECTION SEQUENCE_CLASSIFICATION ZERO_SHOT_IMAGE_CLASSIFICATION"""
NO_CONFIG, NO_SIZE, NO_INPUTS, NO_STEP = LEFT_OUT = (
    "Its default config does not build",
    "It cannot be shrunk",
    "memviz cannot make up its inputs",
    "A real step on those inputs fails",
)
CHECKS = {"trace": "Traces", "batch": "Grows in batch", "length": "In length", "plan": "Plan"}

_DEPTH = re.compile(r"(^|(?<!extract)(?<!conv)_)(n_?layers?|layers|depths?|blocks)$")
_HEADS = re.compile(r"(^|_)(n_?heads?|heads|query_groups)$")
_WIDTH = re.compile(r"hidden|dim$|d_model|embd|embed|width|_size$|channels$")
_INNER = re.compile(r"intermediate|ffn|d_ff|n_inner|dff|mlp_dim|lora_rank|conv_dim|feed_?forward")
_NO_WIDTH = re.compile(r"head|image|patch|position|vocab|window|chunk|kernel|codebook|state|group")


def architectures() -> dict[str, str]:
    """For each model type that has a class, the one that it is most likely trained as."""
    tables = {n: e for n, e in vars(modeling_auto).items() if n.endswith("MAPPING_NAMES")}
    found: dict[str, str] = {}
    for table in (*(f"MODEL_FOR_{each}_MAPPING_NAMES" for each in TASKS.split()), *tables):
        for kind, named in tables[table].items() if table.startswith("MODEL_") else ():
            found.setdefault(kind, named if isinstance(named, str) else named[0])
    return {kind: found[kind] for kind in sorted(found) if kind in transformers.CONFIG_MAPPING}


# Shrinking


def dictionaries(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield settings
    for each in settings.values():
        if isinstance(each, dict):
            yield from dictionaries(each)


def numbers(own: dict[str, Any], pattern: Any) -> dict[str, int]:
    return {k: n for k, n in own.items() if type(n) is int and n > 0 and re.search(pattern, str(k))}


def fewer_layers(settings: dict[str, Any], least: int = 1) -> None:
    """One of each kind of layer stays."""
    for own in dictionaries(settings):
        for key, value in own.items():
            if _DEPTH.search(str(key)) and type(value) is list and "depth" in key:
                own[key] = [min(each, 1) if type(each) is int else each for each in value]
        for key, depth in numbers(own, _DEPTH).items() if "depths" not in own else ():
            lists = {k: e for k, e in own.items() if type(e) is list and len(e) == depth > 2}
            kinds = [str([e[at] for k, e in lists.items() if "type" in k]) for at in range(depth)]
            kept = sorted({*map(kinds.index, kinds), *range(min(least, depth))})[-3:]
            by_layer = {int(at): e for at, e in (own.get("per_layer_config") or {}).items()}
            if by_layer and key == "num_hidden_layers":
                own["per_layer_config"] = {
                    kept.index(at): by_layer[at] for at in by_layer.keys() & kept
                }
            own |= {k: [e[at] for at in kept] for k, e in lists.items()} | {key: len(kept)}
        for key in numbers(own, "first_k_dense|num_dense_layers|kv_shared"):
            own[key] = 0
        if "out_features" in own and "depths" not in own and "hidden_sizes" not in own:
            own["out_features"] = None
        for key, value in own.items():
            if re.search("feature_layer|out_indices|_indexes$|layers?_(ids|indices)$", str(key)):
                is_stages = own.keys() & {"depths", "hidden_sizes", "backbone"}
                if type(value) is list and not is_stages and all(type(n) is int for n in value):
                    own[key] = [min(n, least - ("out_" not in key)) for n in value]


def smaller_tables(settings: dict[str, Any]) -> None:
    """Special tokens stay apart."""
    moved: dict[int, int] = {}

    def token(old: Any) -> Any:
        is_past = type(old) is int and old >= WORDS
        return moved.setdefault(old, WORDS - 1 - len(moved)) if is_past else old

    for own in dictionaries(settings):
        unset = [
            key for key in own if own[key] is None and re.search("per_tok|routed_experts", key)
        ]
        own |= dict.fromkeys(unset, EXPERTS)
        own |= {key: min(n, WORDS) for key, n in numbers(own, "vocab_size").items()}
        own |= {key: min(n, EXPERTS) for key, n in numbers(own, "experts$|^num_expert").items()}
        own |= {
            key: min(n, 2) for key, n in numbers(own, "per_tok|(?<!index_)top_?k$|moe_k").items()
        }
        own |= dict.fromkeys(numbers(own, "^n_group$|topk_group|num_expert_group"), 1)
        own |= {key: min(n, 2 * WIDTH) for key, n in numbers(own, _INNER).items()}
        for key, value in own.items():
            if re.search("token_(id|index)|pad(ding)?_(id|index)", str(key)):
                own[key] = [*map(token, value)] if type(value) is list else token(value)
            elif _INNER.search(str(key)) and type(value) is list:
                own[key] = [min(n, WIDTH // 2) if type(n) is int else n for n in value]


def fewer_heads(settings: dict[str, Any]) -> None:
    """A head keeps its size, and widths that were equal stay so."""
    narrowed: dict[int, int] = {}
    for own in dictionaries(settings):
        heads = numbers(own, _HEADS)
        most = max((n for k, n in heads.items() if re.search("attention|^n(um)?_?h", k)), default=0)
        for width in numbers(own, "^(hidden_size|d_model|n_embd|embed_dim|dim|emb_dim)$").values():
            is_even = most and width % most == 0 and not own.get("head_dim")
            head = width // most if is_even else WIDTH
            narrowed.setdefault(width, head * HEADS)
        own |= {key: min(n, HEADS) for key, n in heads.items() if "mamba" not in key}
        own |= dict.fromkeys(numbers(own, "mamba_d_head"), "auto")
    for own in dictionaries(settings):
        widths = {k: n for k, n in numbers(own, _WIDTH).items() if not _NO_WIDTH.search(k)}
        own |= {key: min(n, narrowed.get(n, n)) for key, n in widths.items()}
    text = numbers(settings.get("text_config") or {}, "^hidden_size$")
    for own in dictionaries(settings) if text else ():  # the defaults of two parts may not match
        own |= dict.fromkeys(numbers(own, "out_hidden_size"), text["hidden_size"])


def smaller_media(settings: dict[str, Any]) -> None:
    for own in dictionaries(settings):
        patch = own.get("patch_size")
        patch = patch[-1] if type(patch) is list and "depths" not in own else patch
        own |= dict.fromkeys(numbers(own, "tokens_per_image"), 4)
        if own is settings or "image_size" in own or patch:
            own["image_size"] = 4 * patch if type(patch) is int and patch > 8 else SIDE
        own |= {key: min(n, 64) for key, n in numbers(own, "max_source_positions").items()}
        own |= dict.fromkeys(numbers(own, "sampling_rate"), 4000)
        own |= {key: min(n, 4) for key, n in numbers(own, "num_frames|frames_per_clip").items()}
    settings["sampling_rate"] = 4000


def shrunk(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The smallest first. The later ones leave out rules that may have broken it."""
    for rules in (
        (fewer_layers, smaller_tables, fewer_heads, smaller_media),
        (partial(fewer_layers, least=2), smaller_tables, fewer_heads),
        (fewer_layers, smaller_tables, smaller_media),
        (smaller_media,),
    ):
        own = copy.deepcopy(settings)
        for rule in rules:
            rule(own)
        yield own


# Real steps


class Real:
    """The model with weights, and the inputs that memviz would give it."""

    def __init__(self, settings: dict[str, Any], kind: str) -> None:
        self.settings, self.example = settings, from_config(settings, kind, None)
        hollow = self.example.model
        if sum(each.numel() for each in hollow.parameters()) > MOST_PARAMETERS:
            raise MemoryError("It has too many parameters.")
        torch.manual_seed(0)
        self.model = type(hollow)(hollow.config).train()
        inputs = self.example.inputs
        is_text = "input_ids" in inputs or self.example.length_axis
        self.text = inputs.get("input_ids", inputs.get("labels")) if is_text else None
        marks = 0 if self.text is None else int((self.text[0] != self.text[0].flatten()[-1]).sum())
        self.lengths = [marks + each if is_text else None for each in TEXTS]

    def inputs(self, batch: int, length: int | None) -> dict[str, Any]:
        def resized(name: str, tensor: Any) -> Any:
            tensor = tensor[: len(tensor) // 8 * batch]
            if tensor.is_floating_point():
                return torch.randn(tensor.shape, dtype=tensor.dtype)
            if length and tensor.shape[1:2] == self.text.shape[1:] and "feature" not in name:
                tensor = tensor[:, torch.arange(length).clamp(max=tensor.shape[1] - 1)]
            return tensor.clone()

        torch.manual_seed(0)
        return {
            n: resized(n, e) if torch.is_tensor(e) else e for n, e in self.example.inputs.items()
        }

    def step(self, model: Any, inputs: dict[str, Any]) -> None:
        transformers.set_seed(1)
        (self.example.loss or default_loss)(model(**inputs)).backward()

    def gradients(self, model: Any) -> list[Any]:
        state = {name: each.clone() for name, each in self.model.named_buffers()}
        self.model.zero_grad()
        self.step(model, self.inputs(BATCHES[0], self.lengths[0]))
        for name, each in self.model.named_buffers():
            if name in state and state[name].shape == each.shape:
                each.data.copy_(state[name])
        return [each.grad.clone() for each in self.model.parameters() if each.grad is not None]

    def peak(self, batch: int, length: int | None) -> int:
        """The gradients are there already, so that they do not hide the feature maps."""
        inputs, cpu = self.inputs(batch, length), [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=cpu, profile_memory=True) as run:
            self.step(self.model, inputs)
        events = sorted(run.profiler.kineto_results.events(), key=lambda each: each.start_ns())
        return max(accumulate(each.nbytes() for each in events if each.name() == "[memory]"))


def said(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:600]


def trainable(kind: str, named: str) -> tuple[Real, list[Any]] | dict[str, str]:
    try:
        settings = json.loads(transformers.CONFIG_MAPPING[kind]().to_json_string(use_diff=False))
    except Exception as error:
        return {"left out": NO_CONFIG, "why": said(error)}
    for own in dictionaries(settings):  # a real step would take a random path
        own |= {key: 0.0 for key in own if "layerdrop" in str(key)}
    is_pair = settings.get("is_encoder_decoder")
    for key in ("pad_token_id", "decoder_start_token_id") if is_pair else ():
        settings[key] = settings.get(key) or 0  # a checkpoint has these
    failures, start = [], time.monotonic()
    for own in shrunk(settings | {"architectures": [named], "dtype": "float32"}):
        stage = NO_SIZE
        try:
            real, stage = Real(own, kind), NO_STEP
            gradients = real.gradients(real.model)
            if all(each.isfinite().all() for each in gradients):
                return real, gradients
            raise ArithmeticError("Its gradients are not finite.")
        except mv.ShapeError as error:
            return {"left out": NO_INPUTS, "why": said(error)}
        except Exception as error:
            failures.append({"left out": stage, "why": said(error)})
        if time.monotonic() - start > SECONDS / 30:
            break
    return max(failures, key=lambda each: each["left out"] == NO_STEP)


def checks(kind: str, named: str) -> Iterator[dict[str, Any]]:
    """Each result is empty where the check holds."""
    if isinstance(found := trainable(kind, named), dict):
        yield found
        return
    (real, expected), stage = found, "trace"
    yield {"left out": "", "as": real.example.name.removeprefix(kind).strip(), "why": ""}
    try:
        options = {"batch": BATCHES[0], "length": real.lengths[0], "accumulate": True}
        mv.simulate(graph := mv.trace(real.example, **options))
        traces, sizes = Traces.of(graph, real.example, None, options), dict[str, Any]()
        result = {"once": graph.holds_at(BATCHES[1], real.lengths[1]), "batch": "", "length": ""}
        for name, size in (("batch", BATCHES[1]), ("length", real.lengths[1])):
            try:
                with_it = sizes | {name: size}
                sizes = with_it if size and traces.at(**with_it) else sizes
            except mv.MemvizError as error:
                result[name] = said(error)
        grown = traces.at(**sizes)
        error = (
            mv.simulate(grown).peak_bytes
            / real.peak(grown.batch, sizes.get("length", real.lengths[0]))
            - 1
        )
        yield result | {
            "trace": f"WRONG by {error:+.1%}" * (abs(error) > TOLERANCE),
            "error": error,
        }
        stage = "plan"
        plan = graph.plan_for(graph.recomputable)
        planned = real.gradients(mv.apply(real.model, plan))
        torch.testing.assert_close(planned, expected, rtol=0, atol=0)
        yield {"plan": "", "recomputed": len(plan.recomputed)}
    except Exception as error:
        yield {stage: said(error)}


def in_children(names: list[str], known: dict[str, str]) -> Iterator[dict[str, Any]]:
    """A child serves until it fails or hangs. Its cache of fake results saves half the time."""

    def work(own: list[str], sender: Any) -> None:
        held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (held + MORE_BYTES,) * 2)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        for kind in own:
            for each in checks(kind, known[kind]):
                sender.send(each)
            gc.collect()
            gc.freeze()
            sender.send(None)

    while names:
        (receiver, sender), own = multiprocessing.Pipe(duplex=False), names[:IN_A_CHILD]
        child = multiprocessing.get_context("fork").Process(target=work, args=(own, sender))
        child.start()
        sender.close()
        for kind in own:
            result = {"kind": kind, "class": known[kind], "left out": NO_SIZE, "why": "Too slow."}
            names, start, part = names[1:], time.monotonic(), {}
            with suppress(EOFError):
                while part is not None and receiver.poll(start + SECONDS - time.monotonic()):
                    result |= (part := receiver.recv()) or {}
            yield result | {"seconds": round(time.monotonic() - start, 1)}
            if part is not None:
                break
        child.kill()
        child.join()


def probe_less() -> None:
    """Most of a tiny model's trace is the search for its longest length, and batch 1's graph."""

    def above_1(sizing: Any, twins: Any, batch: int) -> Any:
        if batch == 1:
            raise mv.ModelError("It is left out.")
        return at_batch(sizing, twins, batch)

    at_batch, Sizing._probes, probes._RUNGS = Sizing._probes, above_1, [16, 32, 64, 128, 512]


def failures_of(result: dict[str, Any]) -> dict[str, str]:
    return {each: why for each in CHECKS if (why := result.get(each, "It did not get there."))}


def report(results: list[dict[str, Any]]) -> None:
    trained = [each for each in results if not each["left out"]]
    heading(f"Of {len(results)} in transformers {transformers.__version__}", "Count")
    for reason in LEFT_OUT:
        row(reason, sum(each["left out"] == reason for each in results))
    row("It trains", len(trained))
    for how, count in sorted(Counter(each["as"] for each in trained if each["as"]).items()):
        row(f"Of those, {how}", count)
    heading("Of those that train", "Count", "Share")
    for title, own in (*((title, {key}) for key, title in CHECKS.items()), ("All", set(CHECKS))):
        count = sum(not failures_of(each).keys() & {"trace", *own} for each in trained)
        row(title, count, f"{count / max(len(trained), 1):.1%}")
    once = sum(each.get("once", False) and not failures_of(each) for each in trained)
    row("All, from one trace", once, f"{once / max(len(trained), 1):.1%}")
    heading("Architecture", "Falls short in", "Why")
    for each in trained:
        for check, why in list(failures_of(each).items())[:1]:
            row(each["kind"], check, why[:200])


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Model types. By default, all.")] = None,
    log: Annotated[Path | None, typer.Option(help="Keeps results. Only names run again.")] = None,
    thorough: Annotated[bool, typer.Option(help="Trace all lengths, and batch 1.")] = False,
) -> None:
    if not thorough:
        probe_less()
    torch.set_num_threads(1)
    logging.disable()
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", mv.DepartureWarning)
    lines = log.read_text().splitlines() if log and log.exists() else []
    results, known = {each["kind"]: each for each in map(json.loads, lines)}, architectures()
    list(checks("llama", known["llama"]))  # so that each child finds all loaded
    for result in in_children(names or [each for each in known if each not in results], known):
        results[result["kind"]] = result
        if log:
            with log.open("a") as file:
                print(json.dumps(result), file=file)
    report([results[each] for each in names or results])


if __name__ == "__main__":
    typer.run(main)
