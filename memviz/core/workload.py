"""A model together with everything that makes a step of it.

Each option is described here alone. The command's flags and the frameworks' checks follow from it.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, is_dataclass
from functools import partial
from inspect import Parameter, Signature
from numbers import Integral
from typing import Any, Generic, TypeVar

from memviz.core.fingerprint import digest
from memviz.core.optimizers import Optimizer, parse_optimizer
from memviz.core.setup import LOOPS
from memviz.core.sharding import FSDP, NONE, parse_cards, parse_mixed_precision, parse_sharding
from memviz.support.cards import card_named
from memviz.support.errors import UsageError, require_choice
from memviz.support.patterns import Patterns
from memviz.support.units import format_shape, parse_count, parse_device, parse_precision

T = TypeVar("T")

VARIANTS = ("lora", "quantize", "chunked_loss")
"""The options that change the model itself."""


def _parse_fixed(names: Any) -> tuple[str, ...]:
    given = names if isinstance(names, tuple | list | set) else [names]
    return tuple(require_choice("size", each, ("batch", "length")) for each in given)


def _parse_autocast(dtype: Any) -> str:
    """Empty where it is off, as it is in float32."""
    name = "" if dtype in (False, "", "none") else parse_precision(dtype)
    return "" if name == "float32" else name


def _parse_quantize(how: Any) -> Any:
    """A checkpoint's own settings come as a dictionary."""
    is_own = isinstance(how, Mapping)
    return how if is_own else require_choice("quantization", str(how).lower(), ("nf4", "int8"))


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
    carried: bool = False
    """Whether it is a size or a part of the Setup, and so comes along with a plan."""
    parse: Callable[[Any], T] = lambda value: value

    def __set_name__(self, _: type, name: str) -> None:
        self.name, self.__doc__ = name, self.help

    def __get__(self, workload: "Workload | None", _: type) -> T:
        value: T = workload.options.get(self.name, self.default) if workload else self.default
        return value

    def __set__(self, _workload: "Workload", _value: object) -> None:
        raise AttributeError(f"A Workload stays as it is. Use `changed({self.name}=...)`.")

    def is_for(self, framework: str) -> bool:
        return not self.only or framework in self.only.split()


class Workload:
    """A model with its inputs and options.

    `inputs` is each input's shape by name or, for PyTorch, a tuple or a dictionary of examples.
    """

    loss = Option[Any](
        None, "Takes the output and, if there is one, the `label`.", only="mxnet torch tensorflow"
    )
    optimizer = Option[Optimizer | None](
        None,
        "sgd, momentum, adam, adamw, or a name that transformers' Trainer knows.",
        "--optimizer NAME",
        after_tracing=True,
        carried=True,
        parse=parse_optimizer,
    )
    batch = Option[int | None](
        None,
        "Another batch size.",
        "--batch N",
        after_tracing=True,
        carried=True,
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
        carried=True,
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
        carried=True,
        parse=parse_precision,
    )
    input_dtypes = Option[Mapping[str, Any] | None](
        None, "The dtypes of single inputs, by name.", only="mxnet torch tensorflow"
    )
    master_weights = Option(
        False,
        "Keep float32 copies of float16 weights.",
        "--master-weights",
        after_tracing=True,
        carried=True,
    )
    frozen = Option[Patterns](
        (), "Weights or layers not trained.", "--frozen PATTERN", only="mxnet torch tensorflow"
    )
    lora = Option[Any](None, "Train adapters of this rank.", "--lora N", only="torch")
    quantize = Option[Any](
        None,
        "nf4 or int8, for the weights of linear layers.",
        "--quantize NAME",
        only="torch",
        parse=_parse_quantize,
    )
    chunked_loss = Option(
        False, "Never hold all of a language model's logits.", "--chunked-loss", only="torch"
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
        carried=True,
        parse=lambda name: card_named(name).name,
    )
    keep_output = Option[bool | None](
        None,
        "The loop holds the model's output until its step ends.",
        "--keep-output/--no-keep-output",
        only="torch",
        after_tracing=True,
        carried=True,
    )
    loop = Option[str | None](
        None,
        "plain, trainer or lightning: when the gradients are cleared.",
        "--loop NAME",
        only="torch",
        after_tracing=True,
        carried=True,
        parse=lambda name: require_choice("loop", str(name).lower(), LOOPS),
    )
    eval_batch = Option[int | None](
        None,
        "Evaluate after the update, at this batch.",
        "--eval-batch N",
        only="torch",
        carried=True,
        parse=partial(parse_count, what="The evaluation's batch"),
    )
    eval_samples = Option[int | None](
        None,
        "The evaluation gathers so many samples' outputs on the device.",
        "--eval-samples N",
        only="torch",
        carried=True,
        parse=lambda count: count and parse_count(count, "The evaluation's samples"),
    )
    expandable_segments = Option[bool | None](
        None,
        "The CUDA allocator has that setting.",
        "--expandable-segments/--no-expandable-segments",
        only="torch",
        after_tracing=True,
        carried=True,
    )
    sharding = Option[str | None](
        None,
        "ddp or fsdp, for one card's share of the training.",
        "--sharding NAME",
        only="torch",
        after_tracing=True,
        carried=True,
        parse=parse_sharding,
    )
    cards = Option[int | None](
        None,
        "How many train together.",
        "--cards N",
        only="torch",
        after_tracing=True,
        carried=True,
        parse=parse_cards,
    )
    mixed_precision = Option[tuple[str, str] | None](
        None,
        "FSDP gathers weights in this dtype.",
        "--mixed-precision TYPE",
        only="torch",
        carried=True,
        parse=parse_mixed_precision,
    )
    accumulate = Option(
        False, "Gradients are there before the step.", "--accumulate", only="torch", carried=True
    )
    autocast = Option[Any](
        None,
        "The dtype of autocast, or none.",
        "--autocast TYPE",
        only="torch",
        carried=True,
        parse=_parse_autocast,
    )
    real = Option(False, "Trace a real run, where values matter.", "--real", only="torch")
    fixed = Option[tuple[str, ...]](
        (),
        "Of batch and length, those that the graph need not change. The trace is then quicker.",
        only="torch",
        parse=_parse_fixed,
    )
    eager_deletion = Option(
        True, "Without it, the executor frees nothing.", "--no-eager-deletion", only="paddle"
    )

    def __init__(self, model: Any, inputs: Any = None, **options: Any) -> None:
        self.model, self.inputs = model, inputs
        self.given = parse_options(options)
        """The user's options, even at their defaults. None counts as not given."""
        self.options = dict(self.given)
        """Those, over the ones that this model usually has."""

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"<Workload of {self.name or type(self.model).__name__}{options}>"

    def changed(self, **parts: Any) -> "Workload":
        """The same with another model, other inputs or other options. None takes one away."""
        other = Workload(**{"model": self.model, "inputs": self.inputs, **self.given, **parts})
        return other.usually(**{n: each for n, each in self.options.items() if n not in parts})

    def usually(self, **options: Any) -> "Workload":
        """The same with these options, where it has none of their names."""
        other = Workload(self.model, self.inputs, **self.given)
        other.options = parse_options(options) | self.options
        return other

    @property
    def example(self) -> str:
        """The same for inputs of the same shapes."""
        return digest(shapes_in_words(self.inputs))


OPTIONS = {name: each for name, each in vars(Workload).items() if isinstance(each, Option)}

Workload.__signature__ = Signature(  # type: ignore[attr-defined]
    [
        Parameter("model", Parameter.POSITIONAL_OR_KEYWORD),
        Parameter("inputs", Parameter.POSITIONAL_OR_KEYWORD, default=None),
        *(Parameter(n, Parameter.KEYWORD_ONLY, default=e.default) for n, e in OPTIONS.items()),
    ]
)


def parse_options(options: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := options.keys() - OPTIONS.keys():
        raise UsageError(
            f"Unknown option {', '.join(sorted(unknown))}. The options are "
            f"{', '.join(OPTIONS)}; shapes go in a dictionary after the model."
        )
    parsed = {n: OPTIONS[n].parse(value) for n, value in options.items() if value is not None}
    return {name: value for name, value in parsed.items() if value is not None}


def stated_among(given: Mapping[str, Any]) -> list[str]:
    """The names of those that ask for something. A switch that is off does not."""

    def is_idle(value: Any, default: Any) -> bool:
        return value is False if default is None else bool(value == default)

    return [name for name, value in given.items() if not is_idle(value, OPTIONS[name].default)]


def choices_among(given: Mapping[str, Any]) -> dict[str, Any]:
    """What plans carry. A function cannot be saved, so None stands for one."""
    own = {name: value for name, value in given.items() if OPTIONS[name].carried}
    return {name: None if callable(value) else value for name, value in own.items()}


def blocked_by(stated: Mapping[str, Any]) -> set[str]:
    """The options that a plan may not fill in: these, and those that would contradict them."""
    contradicted = {
        "cards": stated.get("sharding") == NONE,
        "mixed_precision": stated.get("sharding", FSDP) != FSDP,
        "gpu": stated.get("device") == "cpu",
    }
    return {*stated, *(name for name, is_so in contradicted.items() if is_so)}


def shapes_in_words(inputs: Any) -> str:
    if isinstance(inputs, Mapping) or is_dataclass(inputs):
        parts = inputs if isinstance(inputs, Mapping) else getattr(inputs, "__dict__", {})
        return ", ".join(map(shapes_in_words, parts.values()))
    if not isinstance(shape := getattr(inputs, "shape", inputs), tuple | list):
        return str(inputs) if isinstance(inputs, str | int | float) else type(inputs).__name__
    is_shape = all(isinstance(each, Integral) for each in shape)
    return format_shape(tuple(shape)) if is_shape else ", ".join(map(shapes_in_words, shape))


def as_workload(model: Any, inputs: Any, options: Mapping[str, Any]) -> Workload:
    """The workload of these parts. Given a workload, the other parts replace its own."""
    if isinstance(model, Workload):
        return model.changed(inputs=model.inputs if inputs is None else inputs, **options)
    return Workload(model, inputs, **options)
