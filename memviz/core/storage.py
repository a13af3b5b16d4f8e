"""What one card keeps between steps: weights or their shards, gradients, the optimizer's state."""

from functools import cached_property

from memviz.core.optimizers import Updates, Weight, updates_of
from memviz.core.setup import TORCH, Setup
from memviz.core.sharding import DDP, FSDP, shard_elements
from memviz.core.step import Step
from memviz.core.topology import Integers, Role
from memviz.support.units import ITEM_BYTES


class Storage:
    def __init__(self, step: Step, setup: Setup) -> None:
        self._step, self._setup = step, setup
        self._trained = frozenset(step.topology.trained)

    def dtype_of(self, weight: int) -> str:
        """Of FSDP's shard of it."""
        step, setup = self._step, self._setup
        dtype, is_trained = step.type_of(weight).dtype, weight in self._trained
        if setup.policy and dtype == step.dtype:
            dtype = setup.policy.trained if is_trained else setup.policy.frozen
        return "float32" if setup.master_weights and is_trained and ITEM_BYTES[dtype] < 4 else dtype

    def reduced_dtype(self, weight: int) -> str:
        """Of its gradient, on the way between cards."""
        if policy := self._setup.policy:
            return policy.reduced or self._step.type_of(weight).dtype
        return self.dtype_of(weight)

    def whole_gradient_bytes(self, weight: int) -> int:
        """As FSDP keeps it while it accumulates."""
        return int(self._step.elements[weight]) * ITEM_BYTES[self.reduced_dtype(weight)]

    @cached_property
    def nbytes(self) -> Integers:
        """Each tensor's. Under FSDP a weight is one card's shard, and a cast input counts twice."""
        step, setup = self._step, self._setup
        nbytes, roles = step.nbytes.copy(), step.topology.by_role
        if setup.sharding != FSDP:
            return nbytes
        for at in roles[Role.PARAMETER].tolist():
            elements = shard_elements(step.type_of(at).shape, setup.cards)
            nbytes[at] = elements * ITEM_BYTES[self.dtype_of(at)]
        if setup.policy and setup.policy.inputs:
            cast = [at for at in roles[Role.INPUT] if step.type_of(at).dtype == step.dtype]
            nbytes[cast] += step.elements[cast] * ITEM_BYTES[setup.policy.inputs]
        return nbytes

    @property
    def bucket_bytes(self) -> int:
        """DDP keeps a second copy of every gradient, in which it sums them over the cards."""
        return int(self._step.nbytes[list(self._trained)].sum()) * (self._setup.sharding == DDP)

    @cached_property
    def updates(self) -> Updates:
        """Unless they were traced, those of the optimizer's default implementation."""
        step, setup = self._step, self._setup
        trained = list(step.topology.trained) or step.topology.by_role[Role.PARAMETER_GRADIENT]
        elements, nbytes = step.elements[trained], self.nbytes[trained]
        if traced := setup.traced_updates:
            share = nbytes.sum() / max(step.nbytes[trained].sum(), 1)
            return traced.scaled(share) if setup.sharding == FSDP else traced
        has_masters = setup.master_weights and setup.sharding != FSDP  # else the shards are those
        masters = 4 * elements * (has_masters & (nbytes < 4 * elements))
        names = [step.tensors[at].name for at in trained]
        held = -(-elements // (setup.cards if setup.sharding == FSDP else 1))
        tables = {each.inputs[0] for each in step.topology.forward if each.kind == "embedding"}
        columns = nbytes.tolist(), masters.tolist(), held.tolist(), (e in tables for e in trained)
        weights = list(map(Weight, names, *columns))
        return updates_of(setup.optimizer, weights, setup.device * (step.framework == TORCH))

    @cached_property
    def parts(self) -> dict[str, int]:
        """The bytes, by what they hold."""

        def total(role: Role) -> int:
            return int(self.nbytes[self._step.topology.by_role[role]].sum())

        gradients = total(Role.PARAMETER_GRADIENT)
        if gradients and self._setup.sharding == FSDP:
            gradients = sum(map(self.whole_gradient_bytes, self._trained))
        return {
            "inputs": total(Role.INPUT),
            "weights": total(Role.PARAMETER) + total(Role.STATISTIC),
            "gradients": gradients + self.bucket_bytes,
            "optimizer state": self.updates.state_bytes,
        }
