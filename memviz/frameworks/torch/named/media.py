"""An image, a clip or a sound of the size that a config names, in each form that models take."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from memviz.frameworks.torch.named.trying import Inputs
from memviz.support.units import Shape

BATCH = 8
"""That of `Trainer`."""
_FRAMES = 16
_PATCHES = 32
"""Along each side, for a model that takes images of any size as a row of patches."""
_SECONDS, _SAMPLES_A_SECOND, _SAMPLES_A_FRAME = 10, 16_000, 160
_WHOLE = re.compile("ids$|mask|label|position|timestep|bbox")


def setting(configs: Iterable[Any], names: str) -> Any:
    """The first of these that is set."""
    values = (getattr(each, name, None) for each in configs for name in names.split())
    return next(filter(None, values), None)


def sides_of(size: Any) -> tuple[Any, ...]:
    size = list(size.values()) if isinstance(size, dict) else size
    return tuple(size) if isinstance(size, list | tuple) else (size, size)


def blank(shape: Shape, model: Any) -> Any:
    dtype = getattr(model, "dtype", torch.float32)
    return torch.empty(shape, dtype=dtype, device="meta")


def made_up(name: str, shape: Shape, model: Any, token: int = 1) -> Any:
    """Whole numbers have values, since models look at them."""
    return torch.tensor(token).expand(shape) if _WHOLE.search(name) else blank(shape, model)


def images(model: Any, configs: list[Any], batch: int, usual_side: int) -> Iterator[Inputs]:
    """The plainest form comes first."""
    of_timm = (setting(configs, "pretrained_cfg") or {}).get("input_size")
    size = setting(configs, "image_size img_size") or of_timm
    channels = setting(configs, "num_channels") or (of_timm or [3])[0]
    height, width = sides_of(size or usual_side)[-2:]
    frames = setting(configs, "num_frames frames_per_clip") or _FRAMES

    def pixels(*shape: int) -> Any:  # black ones would be taken for padding
        return torch.ones((), dtype=model.dtype).expand(shape)

    def rows(*values: Any) -> Any:
        return torch.tensor(values).expand(batch, *torch.tensor(values).shape)

    image, sizes = (channels, height, width), rows(height, width)
    patch = sides_of(setting(configs, "patch_size") or 1)[-1]
    down, across = (height // patch, width // patch) if size else (_PATCHES, _PATCHES)
    count, area = down * across, channels * patch * patch
    depth, grid = setting(configs, "temporal_patch_size") or 1, rows(1, down, across)
    for shape in dict.fromkeys([(depth * area,), (channels, patch, patch), (2 * area,)]):
        yield {"image_grid_thw": grid, "pixel_values": blank((batch * count, *shape), model)}
        yield {"grid_thw": grid, "pixel_values": blank((batch * count, *shape), model)}
        yield {"grid_thw": grid, "hidden_states": blank((batch * count, *shape), model)}
    patches = {"pixel_values": blank((batch, count, area), model)}
    mask = {"pixel_attention_mask": rows(1).expand(batch, count)}
    yield patches | mask | {"spatial_shapes": rows(down, across)}
    if pooled := setting(configs, "pooling_kernel_size"):
        side = _PATCHES // 2 * pooled
        places = torch.cartesian_prod(*[torch.arange(side)] * 2).expand(batch, -1, -1)
        for name in "image_position_ids", "pixel_position_ids":
            yield {"pixel_values": blank((batch, side * side, area), model), name: places}
    padded = (torch.arange(width) < width / 2).long().expand(batch, height, width)
    yield {"pixel_values": blank((batch, *image), model), "pixel_mask": padded}
    yield {"pixel_values": blank((batch, *image), model)}
    yield {"pixel_values": blank((batch, *image), model), "image_sizes": sizes}
    if setting(configs, "image_grid_pinpoints"):  # the whole, and the tiles that it is cut into
        for tiles in 2, 3:
            yield {"pixel_values": blank((batch, tiles, *image), model), "image_sizes": sizes}
    if setting(configs, "image_token_id"):
        yield {"pixel_values": pixels(batch, 1, *image)}
    for name in "pixel_values", "pixel_values_videos":
        yield {name: blank((batch, frames, *image), model)}


def sounds(model: Any, configs: list[Any], batch: int) -> Iterator[Inputs]:
    samples = _SECONDS * (setting(configs, "sampling_rate") or _SAMPLES_A_SECOND)
    names = "num_mel_bins feature_projection_input_dim input_feat_per_channel input_feat_size"
    bands = setting(configs, f"{names} input_dim feature_size") or 80
    frames = samples // _SAMPLES_A_FRAME
    encoded = 2 * (setting(configs, "max_source_positions") or 0)  # its first layers halve them
    stacked = next((e.in_features for e in model.modules() if type(e) is torch.nn.Linear), bands)
    for shape in dict.fromkeys([(bands, encoded or frames), (frames, bands), (frames, stacked)]):
        features = {"input_features": blank((batch, *shape), model)}
        mask = torch.tensor(1).expand(batch, frames if shape[0] == frames else shape[1])
        yield features | {"input_features_mask": mask}
        yield features | {"feature_attention_mask": mask}
        yield features
        yield features | {"attention_mask": mask}
    for channels in (), (setting(configs, "audio_channels") or 1,):
        yield {"input_values": blank((batch, *channels, samples), model)}
    if longest := setting(configs, "max_length"):
        yield {"input_values": blank((batch, longest, bands), model)}
