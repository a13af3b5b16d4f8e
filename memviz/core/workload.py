"""A model together with everything that makes a step of it.

Each option is described here alone. The command's flags and the frameworks' checks follow from it.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from inspect import Parameter, Signature
from typing import Any, Generic, TypeVar

from memviz.core.optimizers import Optimizer, parse_optimizer
from memviz.core.sharding import parse_cards, parse_mixed_precision, parse_sharding
from memviz.support.cards import card_named
from memviz.support.errors import UsageError
from memviz.support.patterns import Patterns
from memviz.support.units import parse_count, parse_device, parse_precision

T = TypeVar("T")


@dataclass(eq=False)
class Option(Generic[T]):
    """A keyword of `Workload`. Read from a workload, it is what was given or else the default."""

    default: T
    help: str
    flag: str = ""
    """On the command line, with the name of its value. A switch gives the default's opposite."""
    _: KW_ONLY
    only: str = ""
    """The frameworks that understand it, unless all do."""
    after_tracing: bool = False
    """Whether a graph can still take it."""
    parse: Callable[[Any], T] = lambda value: value

    def __set_name__(self, _: type, name: str) -> None:
        self.name, self.__doc__ = name, self.help

    def __get__(self, workload: "Workload | None", _: type) -> T:
        value: T = workload.given.get(self.name, self.default) if workload else self.default
        return value

    def is_for(self, framework: str) -> bool:
        return not self.only or framework in self.only.split()


@dataclass(frozen=True, init=False)
class Workload:
    """A model with its inputs and options.

    `inputs` is each input's shape by name or, for PyTorch, a tuple or a dictionary of examples.
    """

    model: Any
    inputs: Any
    given: Mapping[str, Any] = field(hash=False)
    """The options that were given, even at their defaults. None counts as not given."""

    loss = Option[Any](
        None, "Takes the output and, if there is one, the `label`.", only="mxnet torch tensorflow"
    )
    optimizer = Option[Optimizer](
        "sgd",
        "sgd, momentum, adam or adamw.",
        "--optimizer NAME",
        after_tracing=True,
        parse=parse_optimizer,
    )
    batch = Option[int | None](
        None,
        "Another batch size.",
        "--batch N",
        after_tracing=True,
        parse=partial(parse_count, what="The batch"),
    )
    batch_axis = Option[int | Mapping[str, int] | None](
        None, "The axis of the batch.", "--batch-axis N", only="mxnet torch paddle"
    )
    length = Option[int | None](
        None,
        "Another sequence length.",
        "--length N",
        only="torch",
        after_tracing=True,
        parse=partial(parse_count, what="The length"),
    )
    length_axis = Option[int | Mapping[str, int] | None](
        None, "The axis of the length.", "--length-axis N", only="torch"
    )
    dtype = Option[Any](
        None,
        "Casts inputs and weights, as to float16.",
        "--dtype TYPE",
        only="mxnet torch paddle",
        after_tracing=True,
        parse=parse_precision,
    )
    input_dtypes = Option[Mapping[str, Any] | None](
        None, "The dtypes of single inputs, by name.", only="mxnet torch tensorflow"
    )
    master_weights = Option(
        False, "Keep float32 copies of float16 weights.", "--master-weights", after_tracing=True
    )
    frozen = Option[Patterns](
        (), "Weights or layers not trained.", "--frozen PATTERN", only="mxnet torch tensorflow"
    )
    lora = Option[Any](
        None, "Train adapters of this rank, for a model by its config.", "--lora N", only="torch"
    )
    training = Option(
        True, "Without it, the forward pass alone.", "--inference", only="mxnet torch"
    )
    until = Option[str | None](None, "End the model at this layer.", "--until LAYER", only="mxnet")
    stages = Option[Patterns | Mapping[str, Patterns]](
        (), "Patterns for the first layer of each stage.", after_tracing=True
    )
    name = Option[str | None](None, "What tables and figures call it.", after_tracing=True)
    device = Option[str | None](
        None,
        "auto, cpu, cuda or cuda:N.",
        "--device NAME",
        after_tracing=True,
        parse=parse_device,
    )
    gpu = Option[str | None](
        None,
        "Predict for this card, such as T4.",
        "--gpu NAME",
        only="torch",
        after_tracing=True,
        parse=lambda name: card_named(name).name,
    )
    keep_output = Option(
        False,
        "The loop holds the model's output until its step ends.",
        "--keep-output/--no-keep-output",
        only="torch",
        after_tracing=True,
    )
    expandable_segments = Option(
        False,
        "The CUDA allocator has that setting.",
        "--expandable-segments",
        only="torch",
        after_tracing=True,
    )
    sharding = Option[str | None](
        None,
        "ddp or fsdp, for one card's share of the training.",
        "--sharding NAME",
        only="torch",
        after_tracing=True,
        parse=parse_sharding,
    )
    cards = Option[int | None](
        None,
        "How many train together.",
        "--cards N",
        only="torch",
        after_tracing=True,
        parse=parse_cards,
    )
    mixed_precision = Option[tuple[str, str] | None](
        None,
        "FSDP gathers weights in this dtype.",
        "--mixed-precision TYPE",
        only="torch",
        parse=parse_mixed_precision,
    )
    accumulate = Option(False, "Gradients are there before the step.", "--accumulate", only="torch")
    autocast = Option[Any](
        None, "The dtype of autocast.", "--autocast TYPE", only="torch", parse=parse_precision
    )
    real = Option(False, "Trace a real run, where values matter.", "--real", only="torch")
    eager_deletion = Option(
        True, "Without it, the executor frees nothing.", "--no-eager-deletion", only="paddle"
    )

    def __init__(self, model: Any, inputs: Any = None, **options: Any) -> None:
        options = {**options.pop("given", {}), **options}  # as `dataclasses.replace` passes them
        if unknown := options.keys() - OPTIONS.keys():
            raise UsageError(
                f"Unknown option {', '.join(sorted(unknown))}. The options are "
                f"{', '.join(OPTIONS)}; shapes go in a dictionary after the model."
            )
        parsed = {n: OPTIONS[n].parse(value) for n, value in options.items() if value is not None}
        given = {name: value for name, value in parsed.items() if value is not None}
        vars(self).update(model=model, inputs=inputs, given=given)

    def changed(self, **parts: Any) -> "Workload":
        """The same with another model, other inputs or other options."""
        return Workload(**{"model": self.model, "inputs": self.inputs, **self.given, **parts})

    def stated_options(self) -> dict[str, Any]:
        """Of `given`, those that are not at their defaults."""
        return {
            name: value
            for name, value in self.given.items()
            if (default := OPTIONS[name].default) is None or value != default
        }


OPTIONS = {name: each for name, each in vars(Workload).items() if isinstance(each, Option)}

Workload.__signature__ = Signature(  # type: ignore[attr-defined]
    [
        Parameter("model", Parameter.POSITIONAL_OR_KEYWORD),
        Parameter("inputs", Parameter.POSITIONAL_OR_KEYWORD, default=None),
        *(Parameter(n, Parameter.KEYWORD_ONLY, default=e.default) for n, e in OPTIONS.items()),
    ]
)


def as_workload(model: Any, inputs: Any, options: Mapping[str, Any]) -> Workload:
    """The workload of these parts. Given a workload, the other parts replace its own."""
    if isinstance(model, Workload):
        return model.changed(inputs=model.inputs if inputs is None else inputs, **options)
    return Workload(model, inputs, **options)
