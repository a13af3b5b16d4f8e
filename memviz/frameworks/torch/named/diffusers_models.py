"""One model of a diffusers pipeline: a U-Net, a transformer or an autoencoder."""

from collections.abc import Iterator
from typing import Any

import torch

from memviz.core.workload import Workload
from memviz.frameworks.torch.model.libraries import imported
from memviz.frameworks.torch.named.hub import BUILD_IT_YOURSELF, building
from memviz.frameworks.torch.named.media import BATCH, blank, made_up, setting, sides_of
from memviz.frameworks.torch.named.trying import (
    Inputs,
    by_argument,
    first_that_runs,
    output_of,
    parameters_of,
    unknown_inputs,
)
from memviz.support.errors import ModelError, listing
from memviz.support.units import Shape

_PROMPT = 77
"""Tokens, as CLIP's encoder gives."""
_TIME_IDS = 6
"""The sizes and the crop that an image is conditioned on."""


def model_of(settings: dict[str, Any], name: str) -> Any:
    named = settings["_class_name"]
    parts = {key: str(each[-1]) for key, each in settings.items() if type(each) is list and each}
    if named.endswith("Pipeline"):
        models = [key for key, kind in parts.items() if "Model" in kind or "Autoencoder" in kind]
        raise ModelError(
            f"{name} is a {named}, which is several models. Add the folder of the one that you "
            f"train to its name: {listing(f'/{each}' for each in models)}."
        )
    diffusers = imported("diffusers")
    with building(name), torch.device("meta"):
        kind: Any = getattr(diffusers, named, None)
        if diffusers.ModelMixin not in getattr(kind, "__mro__", ()):
            version = diffusers.__version__
            raise ModelError(f"diffusers {version} has no model {named}. {BUILD_IT_YOURSELF}")
        return kind.from_config(settings)


def example_for(model: Any, name: str, shapes: dict[str, Shape], training: bool) -> Workload:
    """The sum of its output stands for the loss."""
    taken = parameters_of(model.forward)
    shapes = by_argument(model, main := next(iter(taken)), shapes)
    given = {key: made_up(key, shape, model) for key, shape in shapes.items()}
    batch = shapes.get(main, next(iter(shapes.values()), (BATCH,)))[0]
    inputs = _usual(model, main, batch) | given
    if not given and output_of(model, inputs) is None:
        # Many that have a default are needed all the same.
        tensors = [key for key, each in taken.items() if "Tensor" in str(each.annotation)]
        raise unknown_inputs(model, name, tensors or taken)
    return Workload(model, first_that_runs(model, name, [inputs])).usually(name=name, batch_axis=0)


def _usual(model: Any, main: str, batch: int) -> Inputs:
    config, taken = model.config, parameters_of(model.forward)

    def sized(name: str, *lengths: Any) -> Iterator[tuple[str, Any]]:
        if name in taken and all(type(each) is int for each in lengths):
            yield name, blank((batch, *lengths), model)

    context = "encoder_hid_dim caption_channels joint_attention_dim cross_attention_dim"
    sides = sides_of(setting([config], "sample_size"))
    inputs: Inputs = {
        **dict(sized(main, setting([config], "in_channels"), *sides)),
        **dict(sized("encoder_hidden_states", _PROMPT, setting([config], context))),
        **dict(sized("pooled_projections", setting([config], "pooled_projection_dim"))),
    }
    is_by_class = setting([config], "num_class_embeds num_embeds_ada_norm") and len(inputs) == 1
    for name in taken.keys() & {"timestep"} | taken.keys() & {"class_labels" * bool(is_by_class)}:
        inputs[name] = torch.tensor(0).expand(batch)
    if setting([config], "addition_embed_type") == "text_time":
        width = config.projection_class_embeddings_input_dim
        pooled = blank((batch, width - _TIME_IDS * config.addition_time_embed_dim), model)
        times = blank((batch, _TIME_IDS), model)
        inputs["added_cond_kwargs"] = {"text_embeds": pooled, "time_ids": times}
    return inputs
