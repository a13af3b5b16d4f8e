"""`Setup`: the training around a step. Its defaults are the usual PyTorch loop."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct, structs

from memviz.core.allocator_conf import AllocatorConf
from memviz.core.optimizers import OPTIMIZER_TITLES, Updates
from memviz.core.sharding import NONE, Policy
from memviz.core.versions import CHECKED, release_of
from memviz.support.units import MOST_BYTES

Count = Annotated[int, Meta(ge=0, lt=MOST_BYTES)]

TORCH = "torch"
FRAMEWORK_TITLES = {
    "mxnet": "MXNet",
    TORCH: "PyTorch",
    "paddle": "Paddle",
    "tensorflow": "TensorFlow",
}
PLAIN_LOOP, TRAINER, LIGHTNING = LOOPS = ("plain", "trainer", "lightning")
"""They clear the gradients before the forward pass, after the update, and before backward."""


class Held(Struct, frozen=True):
    """Memory that a script holds beside its step, as it was seen in a run."""

    name: str
    nbytes: Count
    tokens: Annotated[int, Meta(ge=0)] = 0
    """The batch times the length at which it has that size. 0 if it does not grow with them."""
    ends_with_forward: bool = False
    ends_before_loss: bool = False
    """As the old logits do in `logits = model(x)`."""

    def bytes_at(self, batch: int, length: int | None) -> int:
        return self.nbytes * batch * (length or 1) // self.tokens if self.tokens else self.nbytes


class Setup(Struct, frozen=True):
    """All that a figure assumes beside the step and its sizes."""

    optimizer: str = "adamw"
    traced_updates: Updates | None = None
    """Of an optimizer that was given as a function. Then `optimizer` is only its name."""
    master_weights: bool = False
    keep_output: bool = True
    """The loop holds the model's output until its step ends."""
    loop: str = PLAIN_LOOP
    accumulate: bool = False
    autocast: str = ""
    padded: bool = False
    """The batch comes with an attention mask."""

    eval_batch: Count = 0
    """0 if there is no evaluation."""
    eval_samples: Count = 0
    """How many samples' outputs it gathers on the device."""

    sharding: str = NONE
    cards: int = 1
    """With `ddp` or `fsdp`, the step and its batch are those of one card among so many."""
    policy: Policy | None = None

    device: str = ""
    """`cpu` or `cuda`, where the framework runs other operators on each."""
    gpu: str = ""
    capability: tuple[int, int] | None = None
    traced_for: str = ""
    """The card whose kernels the step has. `gpu` is that one, or another that runs the same."""
    expandable_segments: bool = False
    allocator_conf: str = ""
    """The allocator's other settings, as `PYTORCH_CUDA_ALLOC_CONF` has them."""
    version: str = ""
    """Of PyTorch."""
    held: tuple[Held, ...] = ()
    slices_inputs: bool = False
    """They are views of data among `held`, and take no memory of their own."""
    labels_are_inputs: bool = False
    """What the loss takes beside the output lies in the model's inputs, as for an autoencoder."""

    @property
    def unconfirmed(self) -> list[str]:
        """What in it has never been held against a real run or a rehearsal."""
        release, is_sharded = release_of(self.version), self.sharding != NONE
        unchecked = [f"PyTorch {'.'.join(map(str, release))}"] * (release not in ((), *CHECKED))
        return ["sharding"] * (is_sharded and self.device == "cuda") + unchecked

    @property
    def allocator(self) -> AllocatorConf:
        return AllocatorConf(self.expandable_segments, self.allocator_conf)

    def in_this_environment(self) -> "Setup":
        """With the settings that PyTorch's CUDA allocator would read from it."""
        if self.device != "cuda":
            return self
        return structs.replace(self, **AllocatorConf.of_environment()._asdict())

    @property
    def engine_in_words(self) -> str:
        return f"{self.sharding.upper()} on {self.cards} card{'s' * (self.cards > 1)}"

    def in_words(self, framework: str, *, training: bool = True) -> str:
        """The line under every answer."""
        loop = ", ".join(self._loop_in_words(framework == TORCH, training=training))
        software = f"{FRAMEWORK_TITLES.get(framework, framework)} {self.version}".strip()
        return f"Assumed: {loop}; {', '.join([*self._place_in_words(), software])}."

    def _loop_in_words(self, has_output: bool, *, training: bool) -> Iterator[str]:
        if not training:
            yield "inference"
        else:
            title = OPTIMIZER_TITLES.get(self.optimizer)
            yield f"{self.optimizer} as traced" if self.traced_updates or not title else title
            if self.master_weights:
                yield "float32 master weights"
            if self.accumulate:
                yield "accumulated gradients"
            if has_output and self.keep_output:
                yield "the output kept until the step ends"
            elif has_output:
                yield "the output let go before backward"
            if self.loop == LIGHTNING:
                yield "the last gradients held through the forward pass"
        if self.eval_batch:
            gathered = f" that gathers {self.eval_samples:,} outputs" * bool(self.eval_samples)
            yield f"an evaluation at batch {self.eval_batch}{gathered}"
        if self.held:
            yield "what the script holds beside its step"
        if self.autocast:
            yield f"{self.autocast} autocast"
        if self.padded:
            yield "an attention mask"
        if self.sharding != NONE:
            yield self.sharding.upper() + " with mixed precision" * bool(self.policy)

    def _place_in_words(self) -> Iterator[str]:
        if self.device == "cpu":
            yield "on the CPU"
        elif self.device:
            kernels = f" (traced for {self.traced_for})" * (self.traced_for != self.gpu)
            yield f"on {self.gpu or 'CUDA'}{kernels}"
            if self.expandable_segments:
                yield "expandable segments"
            if self.allocator_conf:
                yield f"the allocator's {self.allocator_conf}"


PLAIN = Setup(optimizer="sgd", keep_output=False)
"""Of the other frameworks. Their graphs hold the output or not, and may name their optimizer."""
ON_THE_CPU = structs.replace(PLAIN, device="cpu")
