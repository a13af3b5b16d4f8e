"""The length that a model's config says it was made for."""

from typing import Any


def most_positions(model: Any) -> int:
    """It is 0 where the config names none."""
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    count = getattr(config, "max_position_embeddings", 0)
    tables = (getattr(each, "position_embeddings", None) for each in model.modules())
    rows = (getattr(each, "padding_idx", None) for each in tables)
    unused = next((row + 1 for row in rows if row is not None), 0)  # RoBERTa counts from there
    return max(count - unused, 0) if type(count) is int else 0
