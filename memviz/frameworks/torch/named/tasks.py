"""Ordinary inputs and labels for a model of transformers', from its arguments and its class."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from memviz.core.workload import Workload
from memviz.frameworks.torch.model.losses import default_loss
from memviz.frameworks.torch.model.positions import most_positions
from memviz.frameworks.torch.named.media import BATCH, blank, images, made_up, setting, sounds
from memviz.frameworks.torch.named.transformers_models import parts_of
from memviz.frameworks.torch.named.trying import (
    Inputs,
    by_argument,
    first_that_runs,
    output_of,
    parameters_of,
)
from memviz.frameworks.torch.operators import tensors_within
from memviz.support.errors import PredictionWarning, ShapeError, warn
from memviz.support.units import Shape

USUAL_LENGTH = 2048
_TRANSCRIPT = 100
_CHOICES = 4
_IGNORED = -100
_USUAL_SIDES = {"Detection": 800, "Segmentation|Depth": 512, "": 224}
"""Of an image, by the task, where the config names none."""
_WRITES = re.compile(
    "LMHead|For.*LM$|ConditionalGeneration|2Text|ToText|EncoderDecoderModel|ForCTC"
)
_MEDIUM = re.compile("pixel|features|values")


def example_for(model: Any, name: str, shapes: dict[str, Shape], training: bool) -> Workload:
    taken, main = parameters_of(model.forward), str(model.main_input_name)
    token = int(setting([model.config], "pad_token_id") != 1)  # padding has no position in RoBERTa
    shapes = by_argument(model, main, shapes)
    given = {key: made_up(key, shape, model, token) for key, shape in shapes.items()}
    batch = shapes.get("input_ids", next(iter(shapes.values()), (BATCH,)))[0]
    own = {key: each for key, each in given.items() if _MEDIUM.search(key)}
    media = [own] if own else [e for e in _media(model, batch) if e.keys() <= taken.keys()]
    has_text = "input_ids" in taken
    media = ([{}, *media] if given else [*media, {}]) if has_text else media
    offers = (_completed(model, each, given, batch, token, training) for each in media)
    inputs = first_that_runs(model, name, filter(None, offers))

    axes = {key: 0 for key in inputs if _MEDIUM.search(key) or key == "hidden_states"}
    options: dict[str, Any] = {"batch_axis": axes or None}
    if "MultipleChoice" in type(model).__name__:
        options["length_axis"] = 2
    elif not has_text and _writes(model) and "labels" in inputs:
        options["length_axis"] = {"labels": 1}
    if not (given or axes) and any(map(_MEDIUM.search, taken)):
        name = _lacking(name, "on text alone", "its other inputs")
    if training and not inputs.keys() & {"labels", "start_positions", "return_loss"}:
        options["loss"] = _any_loss
        if any(each.endswith("labels") for each in taken):
            name = _lacking(name, "without its loss", "its labels")
    return Workload(model, inputs).usually(name=name, **options)


def _lacking(name: str, how: str, what: str) -> str:
    warn(
        f"{name} is traced {how}, since memviz cannot make up {what}. For the whole step, give "
        "examples of all its inputs.",
        PredictionWarning,
    )
    return f"{name} {how}"


def _any_loss(output: Any) -> Any:
    has_own = getattr(output, "loss", None) is not None
    return default_loss(output if has_own else tensors_within(output))


def _writes(model: Any) -> bool:
    """Whether its labels are tokens."""
    return bool(model.can_generate() or _WRITES.search(type(model).__name__))


def _media(model: Any, batch: int) -> Iterator[Inputs]:
    def configs(part: str) -> list[Any]:
        parts = list(parts_of(model.config))
        named = (getattr(e, n) for e in parts for n in e.sub_configs if re.search(part, n))
        return [*(each for own in filter(None, named) for each in parts_of(own)), model.config]

    side = next(n for task, n in _USUAL_SIDES.items() if re.search(task, type(model).__name__))
    yield from images(model, configs("vis|image|^encoder|backbone"), batch, side)
    yield from sounds(model, configs("audio|^encoder"), batch)


def _completed(
    model: Any, medium: Inputs, given: Inputs, batch: int, token: int, training: bool
) -> Inputs:
    """With the text and the labels that go with the medium. Empty if the model cannot read it."""
    taken, text = parameters_of(model.forward), Inputs()
    if (ids := given.get("input_ids")) is None:
        most = most_positions(model) or setting([model.config], "max_target_positions")
        usual = min(USUAL_LENGTH, most or USUAL_LENGTH)
        choices = [_CHOICES] * ("MultipleChoice" in type(model).__name__)
        length = usual if "input_ids" in taken else min(usual, _TRANSCRIPT)
        ids = torch.tensor(token).expand(batch, *choices, length)
    targets = ids
    if "input_ids" in taken:
        if (marks := _marks(model, medium, batch)) is None:
            return {}
        if marks and medium and "input_ids" in given and not medium.keys() & given.keys():
            return {}  # the text alone was asked for
        if marks:
            ids = _marked(ids, marks, token, may_grow="input_ids" not in given)
            is_text = ids != marks[0]
            targets = ids.where(is_text, _IGNORED)
            kinds = taken.keys() & {"mm_token_type_ids", "token_type_ids"} if medium else ()
            text = {each: (~is_text).long() for each in sorted(kinds)}
        # At the start of each row, so that a batch of any size has some.
        mask = torch.arange(ids.shape[-1]).clamp(max=1).expand(ids.shape)
        text = {"input_ids": ids, "attention_mask": mask, **text}
        if "mm_token_type_ids" in taken:
            text.setdefault("mm_token_type_ids", torch.tensor(0).expand(ids.shape))
        text |= {"bbox": torch.tensor(0).expand(*ids.shape, 4)} if "bbox" in taken else {}
    labels = _labels(model, given.get("decoder_input_ids", targets), medium) if training else {}
    is_shifted = "labels" in labels and _writes(model)
    if "decoder_input_ids" in taken and model.config.is_encoder_decoder and not is_shifted:
        text["decoder_input_ids"] = ids
    # A tensor that is passed twice goes by its first name.
    return text | labels | medium | {n: each for n, each in given.items() if n != "input_ids"}


def _marks(model: Any, medium: Inputs, batch: int) -> list[int] | None:
    """The special tokens that each row must have: one for each vector that its medium comes to."""
    config = model.config
    if not medium:
        ends = config.is_encoder_decoder and "SequenceClassification" in type(model).__name__
        return [config.eos_token_id] if ends else []
    kind = "image" if any("pixel" in each for each in medium) else "audio"
    mark = getattr(config, f"{kind}_token_id", getattr(config, f"{kind}_token_index", None))
    readers = (getattr(each, f"get_{kind}_features", None) for each in (model.base_model, model))
    if mark is None or (read := next(filter(None, readers), None)) is None:
        return []
    taken = parameters_of(read)
    output = output_of(read, {name: each for name, each in medium.items() if name in taken})
    if not (vectors := tensors_within(getattr(output, "pooler_output", output))):
        return None
    return [mark] * (sum(each.numel() // each.shape[-1] for each in vectors) // batch)


def _marked(ids: Any, marks: list[int], token: int, *, may_grow: bool) -> Any:
    """They follow the padding. A longer row goes on with text, so this one ends in some."""
    if (spare := ids.shape[-1] - len(marks) - 1) < 2 and not may_grow:
        raise ShapeError(f"Each row needs {len(marks):,} special tokens. Give longer input_ids.")
    row = [token, *marks, *[token] * (spare if spare >= 2 else _TRANSCRIPT)]
    return torch.tensor(row).expand(len(ids), -1)


def _labels(model: Any, tokens: Any, medium: Inputs) -> Inputs:
    taken, task = parameters_of(model.forward), type(model).__name__
    zero, batch = torch.tensor(0), len(tokens)
    if "start_positions" in taken:
        return {
            name: torch.tensor(1).expand(batch) for name in ("start_positions", "end_positions")
        }
    if "return_loss" in taken and "labels" not in taken:
        return {"return_loss": True}
    if "labels" not in taken:
        return {}
    if _writes(model):
        return {"labels": tokens}
    if "TokenClassification" in task:
        return {"labels": zero.expand(tokens.shape)}
    if "SemanticSegmentation" in task and "pixel_values" in medium:
        return {"labels": zero.expand(batch, *medium["pixel_values"].shape[-2:])}
    if re.search("(Sequence|Image|Video|Audio)Classification$|MultipleChoice|NextSentence", task):
        count, problem = model.config.num_labels, model.config.problem_type or "single"
        is_one_class = "Classification" not in task or (count > 1 and "single" in problem)
        return {"labels": zero.expand(batch) if is_one_class else blank((batch, count), model)}
    return {}
