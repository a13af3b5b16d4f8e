"""A model together with everything that makes a step of it."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, TypedDict, cast

from memviz.core.devices import device_kind
from memviz.core.errors import UsageError, require_choice
from memviz.core.graph import OPTIMIZER_STATES
from memviz.core.patterns import Patterns
from memviz.core.units import parse_count, parse_precision


@dataclass(frozen=True)
class Workload:
    """A model with its inputs, loss and optimizer."""

    model: Any
    inputs: Any = None
    """Each input's shape, by name. For PyTorch, a tuple or a dictionary of example tensors."""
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
    device: str | None = None
    """`cpu` or `cuda`: where a PyTorch step is predicted for. By default, where its weights are."""
    accumulate: bool = False
    """PyTorch: gradients are there before the step, so they are resident and not in the peak."""
    autocast: Any = None
    """PyTorch: the dtype of `torch.autocast` around the forward pass and the loss."""
    real: bool = False
    """PyTorch: trace a real run, for a model whose shapes or branches depend on its values."""
    eager_deletion: bool = True
    """Paddle: whether the executor frees a tensor after its last use."""

    def __post_init__(self) -> None:
        require_choice("optimizer", self.optimizer, OPTIMIZER_STATES)
        if self.batch is not None:
            object.__setattr__(self, "batch", parse_count(self.batch, "The batch"))
        for name in ("dtype", "autocast"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, parse_precision(getattr(self, name)))
        if self.device is not None:
            kind = None if self.device == "auto" else device_kind(self.device)
            object.__setattr__(self, "device", kind)

    def stated_options(self) -> "Options":
        """The options that are not at their defaults."""
        given = {each.name: getattr(self, each.name) for each in fields(self) if each.kw_only}
        return cast(Options, {name: v for name, v in given.items() if not _is_default(name, v)})


def _is_default(option: str, value: Any) -> bool:
    default = getattr(Workload, option)
    return value is None if default is None else bool(value == default)  # a loss may be a tensor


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
    device: str | None
    accumulate: bool
    autocast: Any
    real: bool
    eager_deletion: bool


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
