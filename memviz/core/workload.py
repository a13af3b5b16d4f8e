"""A model together with everything that makes a step of it."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, TypedDict, cast

from memviz.core.errors import UsageError, require_choice
from memviz.core.graph import OPTIMIZER_STATES
from memviz.core.patterns import Patterns
from memviz.core.units import parse_count, parse_precision


@dataclass(frozen=True)
class Workload:
    """A model with its inputs, loss and optimizer."""

    model: Any
    inputs: Any = None
    """Each input's shape, by name."""
    _: KW_ONLY
    loss: Any = None
    """Takes the model's output and, if there is an input named `label`, that label."""
    optimizer: str = "sgd"
    """`sgd`, `momentum` or `adam`."""
    batch: int | None = None
    """Replaces the batch size in the inputs' shapes."""
    batch_axis: int | Mapping[str, int] | None = None
    """Where inputs carry the batch, for all or by name. By default it is worked out."""
    dtype: Any = None
    """Casts the model's floating-point inputs and weights."""
    input_dtypes: Mapping[str, Any] | None = None
    """Of single inputs by name, where the model does not say and they are not float32."""
    master_weights: bool = False
    """Whether the optimizer holds float32 copies of float16 weights."""
    frozen: Patterns = ()
    """Weights that get no gradient, by their own name or their layer's."""
    training: bool = True
    until: str | None = None
    """A layer at which the model ends."""
    stages: Patterns | Mapping[str, Patterns] = ()
    """Patterns for the first layer of each stage."""
    name: str | None = None

    def __post_init__(self) -> None:
        require_choice("optimizer", self.optimizer, OPTIMIZER_STATES)
        if self.batch is not None:
            object.__setattr__(self, "batch", parse_count(self.batch, "The batch"))
        if self.dtype is not None:
            object.__setattr__(self, "dtype", parse_precision(self.dtype))

    def stated_options(self) -> "Options":
        """The options that are not at their defaults."""
        given = {each.name: getattr(self, each.name) for each in fields(self) if each.kw_only}
        return cast(
            Options,
            {name: value for name, value in given.items() if value != getattr(Workload, name)},
        )


class Options(TypedDict, total=False):
    """The keyword arguments of `Workload`, for functions that take a workload's parts."""

    loss: Any
    optimizer: str
    batch: int | None
    batch_axis: int | Mapping[str, int] | None
    dtype: Any
    input_dtypes: Mapping[str, Any] | None
    master_weights: bool
    frozen: Patterns
    training: bool
    until: str | None
    stages: Patterns | Mapping[str, Patterns]
    name: str | None


def as_workload(model: Any, inputs: Any, options: Options) -> Workload:
    """The workload of these parts. Given a workload, the other parts replace its own."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise UsageError(
            f"Unknown option {', '.join(sorted(unknown))}. The options are "
            f"{', '.join(Options.__annotations__)}; shapes go in a dictionary after the model."
        )
    if isinstance(model, Workload):
        return replace(model, inputs=model.inputs if inputs is None else inputs, **options)
    return Workload(model, inputs, **options)
