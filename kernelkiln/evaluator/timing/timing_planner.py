"""Traces a reference at one shape, to find which draws its timed calls fix, and the work that those calls need."""

import contextlib
from collections.abc import Collection
from types import ModuleType
from typing import Any

import torch

from kernelkiln.evaluator import loading, task_source
from kernelkiln.evaluator.correctness import weights
from kernelkiln.evaluator.correctness.redzones import bits
from kernelkiln.evaluator.faults import describe
from kernelkiln.evaluator.gpu import tf32_flags
from kernelkiln.evaluator.inspection.costs import FusedAttention, MatmulCounter
from kernelkiln.evaluator.timing.accesses import READ, WRITTEN, Accesses
from kernelkiln.evaluator.timing.data_flow import TensorUses, is_integer, is_mask
from kernelkiln.evaluator.timing.fixed_draws import choose_draws, fixing_all
from kernelkiln.evaluator.timing.relevance import Relevance, find_relevance, is_narrow
from kernelkiln.evaluator.timing.timing_plan import FIXED_SEED, FixedDraws, TimingPlan
from kernelkiln.records import OWN_WEIGHT, ShapeFacts, Task, Work
from kernelkiln.runtime.module_tensors import named_tensors
from kernelkiln.runtime.strides import clone_with_strides


def make_timing_plan(task: Task, facts: ShapeFacts, module: ModuleType, device: torch.device) -> TimingPlan:
    """`module` is the task's source, loaded at this shape. A backward shape is traced through its forward pass."""
    try:
        return _TimingPlanner(task, facts, module, device).plan()
    except Exception as error:  # the reference has passed its checks, so the task can still be timed
        integers = tuple(name for name, tensor in facts.writes.items() if "float" not in tensor.dtype)
        problem = describe(error).splitlines()[0]
        return TimingPlan(work=Work.dense(facts), carried=tuple(facts.writes), steering=integers, problem=problem)


class _Call:
    """One forward call, on a model and inputs of its own that are the same in every process."""

    def __init__(self, task: Task, facts: ShapeFacts, module: ModuleType, device: torch.device) -> None:
        self._model = loading.construct(module.Model, module, task, device)
        self._facts, self._device = facts, device
        tf32_flags.set_tf32(facts.tf32)
        task_source.seed(FIXED_SEED, device)
        weights.randomise(self._model, set())
        with fixing_all(module, device):
            # As in the shared buffer, no two inputs share memory.
            self._values = [_copy(value) for value in loading.make_inputs(module, task, device)]
        self.inputs = _named(facts, self._values)

    def tensors(self) -> dict[str, torch.Tensor]:
        """Returns the inputs, then the module's weights and updated state as they now are."""
        held = self._model.state_dict(keep_vars=True) | named_tensors(self._model)
        own = {OWN_WEIGHT + name: held[name] for name in (*self._facts.state, *self._facts.updated_state)}
        return self.inputs | own

    def run(self, autocast: str | None = None) -> object:
        task_source.seed(FIXED_SEED, self._device)
        facts = self._facts.model_copy(update={"autocast": autocast}) if autocast else self._facts
        return loading.flat_forward(self._model, facts, self._device)(*self._values)


class _TimingPlanner:
    def __init__(self, task: Task, facts: ShapeFacts, module: ModuleType, device: torch.device) -> None:
        self._task, self._facts, self._module, self._device = task, facts, module, device

    def plan(self) -> TimingPlan:
        facts, call = self._facts, self._new_call()
        tensors = call.tensors()
        before = {name: tensors[name].clone() for name in facts.writes}
        varying = {name: tensors[name] for name in (*call.inputs, *facts.writes)}
        masks = {name for name, tensor in varying.items() if is_mask(tensor)}
        uses, accesses = TensorUses(tensors), Accesses(tensors.values())
        with uses.following(), accesses, MatmulCounter() as counter, FusedAttention(lambda: counter.flops) as attention:
            call.run()
        deciding = masks | {name for name in uses.steering & varying.keys() if is_integer(tensors[name])}
        carried = [name for name in facts.writes if accesses.to(tensors[name]).count_bytes(READ)]
        after = call.tensors()
        for name, old in before.items():
            access = accesses.to(tensors[name])
            if after[name] is not tensors[name] or not access.count_bytes(WRITTEN):  # as for batch norm's statistics
                access.note(WRITTEN, tensors[name])
            if deciding and not old.is_complex():
                access.keep_only(WRITTEN, tensors[name], bits(after[name]) != bits(old))
        flops = facts.flops
        if deciding:
            del before
            relevance = self._relevance(tensors.keys() - deciding, any(map(is_narrow, tensors.values())))
            for name, needed in relevance.elements.items():
                if name in uses.selected and needed.ndim:
                    needed = needed.any(-1, keepdim=True) if bool(needed.any()) else ~needed
                accesses.to(tensors[name]).keep_only(READ, tensors[name], needed)
            # The inspector counted on other lengths, if a reference slices by them.
            traced = counter.flops - attention.skipped_flops
            flops = round(relevance.share_of_flops * (flops if facts.backward else flops and (traced or flops)))
        moved = self._untraced_bytes(call.inputs) + accesses.count_bytes(READ) + accesses.count_bytes(WRITTEN)
        return TimingPlan(
            work=Work(bytes_moved=moved, flops=flops),
            fixed=self._fixed_draws(deciding & call.inputs.keys(), masks),
            carried=tuple(carried),
            steering=tuple(name for name in carried if name in deciding or name in uses.steering),
        )

    def _new_call(self) -> _Call:
        return _Call(self._task, self._facts, self._module, self._device)

    def _untraced_bytes(self, inputs: Collection[str]) -> int:
        """Returns the bytes of the outputs, and at a backward shape of their gradients, which all count."""
        facts = self._facts
        given = (argument.tensor for argument in facts.inputs if argument.tensor and argument.name in inputs)
        traced = (*given, *facts.state.values(), *facts.writes.values())
        return facts.bytes_moved - sum(tensor.size_bytes for tensor in traced)

    def _relevance(self, names: Collection[str], has_narrow_types: bool) -> Relevance:
        """Everything counts as relevant if the reference has no gradient, or that does not fit in memory."""
        for widens in (True, False) if has_narrow_types or self._facts.autocast == "float16" else (False,):
            with contextlib.suppress(Exception):
                return self._differentiate(names, widens)
        return Relevance({}, 1)

    def _differentiate(self, names: Collection[str], widens: bool) -> Relevance:
        call, autocast = self._new_call(), "bfloat16" if widens and self._facts.autocast else None
        tensors = {name: tensor for name, tensor in call.tensors().items() if name in names}

        def run() -> object:
            returned = call.run(autocast)
            return returned, [tensor for name, tensor in call.tensors().items() if name in self._facts.writes]

        return find_relevance(run, tensors, self._facts.writes, widens)

    def _fixed_draws(self, wanted: Collection[str], masks: Collection[str]) -> FixedDraws:
        def draw() -> dict[str, torch.Tensor]:
            return _named(self._facts, loading.make_inputs(self._module, self._task, self._device))

        return choose_draws(self._module, self._device, draw, wanted, masks) if wanted else FixedDraws()


def _named(facts: ShapeFacts, values: list[Any]) -> dict[str, torch.Tensor]:
    return {argument.name: value for argument, value in zip(facts.inputs, values, strict=False) if argument.tensor}


def _copy(value: Any) -> Any:
    return clone_with_strides(value) if isinstance(value, torch.Tensor) else value
