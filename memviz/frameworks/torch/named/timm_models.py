"""An image classifier of timm's, by its name or by the config that it has on the hub."""

from typing import Any

import torch

from memviz.core.workload import Workload
from memviz.frameworks.torch.model.inputs import LABEL
from memviz.frameworks.torch.model.libraries import imported
from memviz.frameworks.torch.named.hub import building
from memviz.frameworks.torch.named.media import BATCH, blank
from memviz.support.errors import ModelError, suggestion
from memviz.support.units import Shape


def model_of(settings: dict[str, Any], name: str) -> Any:
    timm, kind = imported("timm"), settings["architecture"]
    if not timm.is_model(kind) or ":" in kind:  # with a source, it would fetch
        known = suggestion(kind, timm.list_models())
        if "/" in kind:
            known = f" For one on the hub, give 'hf:{kind.rpartition(':')[2]}'."
        raise ModelError(f"timm {timm.__version__} has no model {kind!r}.{known}")
    with building(name), torch.device("meta"):
        options = {"num_classes": settings.get("num_classes"), **settings.get("model_args", {})}
        usual = settings.get("pretrained_cfg")
        return timm.create_model(kind, False, usual, checkpoint_path=None, **options)


def example_for(model: Any, name: str, shapes: dict[str, Shape], training: bool) -> Workload:
    """A model that has no classes gives features, whose sum stands for a loss."""
    usual = getattr(getattr(model, "patch_embed", None), "img_size", None)
    channels, *sides = model.pretrained_cfg["input_size"]
    channels = getattr(model, "in_chans", channels)
    shape = next(iter(shapes.values()), (BATCH, channels, *(usual or sides)))
    inputs, loss = {"x": blank(shape, model)}, None
    if training and model.num_classes:
        inputs[LABEL] = torch.tensor(0).expand(shape[0])
        loss = torch.nn.functional.cross_entropy
    return Workload(model, inputs).usually(name=name, loss=loss, batch_axis=0)
