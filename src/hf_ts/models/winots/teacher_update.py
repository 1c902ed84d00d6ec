"""Updating a teacher after each optimizer step, whichever trainer or loop takes the step."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, distributed, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from hf_ts.models.winots.objectives import TeacherObjective

PAPER_MOMENTUM = 0.9996
# A momentum that is scaled to a run gives the teacher a time constant of the run's length divided by this.
TIME_CONSTANTS_PER_RUN = 10


class TeacherUpdate:
    """Calls an objective's `update_teacher` when an optimizer that holds its student has stepped.

    Attributes:
        momentum: The teacher's momentum for the next step. None follows the step count, up to `PAPER_MOMENTUM`.
        statistics: What the latest update returned for logging.
    """

    def __init__(self) -> None:
        self.momentum: float | None = None
        self.statistics: dict[str, Tensor] = {}
        self.step_count = 0

    def schedule(self, objective: nn.Module, encoder: nn.Module) -> None:
        """Request an update of the teacher `encoder` after the next step. Call it in every forward pass."""
        if isinstance(objective, TeacherObjective) and objective.training and torch.is_grad_enabled():
            _PENDING[self] = objective, encoder

    def _apply_after(self, optimizer: Optimizer) -> None:
        objective, encoder = _PENDING[self]
        student = set(objective.student.parameters())
        weights = (weight for group in optimizer.param_groups for weight in group["params"] if weight in student)
        if (weight := next(weights, None)) is None:
            return
        del _PENDING[self]
        # The optimizer's own count survives a resume.
        self.step_count = int(optimizer.state.get(weight, {}).get("step", self.step_count + 1))
        momentum = self.momentum
        if momentum is None:
            momentum = min(PAPER_MOMENTUM, self.step_count / (self.step_count + TIME_CONSTANTS_PER_RUN))
        self.statistics = objective.update_teacher(encoder, momentum, _sum_over_processes)


def _sum_over_processes(tensor: Tensor) -> Tensor:
    if distributed.is_available() and distributed.is_initialized():
        distributed.all_reduce(tensor := tensor.clone())
    return tensor


def _apply_pending_updates(optimizer: Optimizer, *_: Any) -> None:
    for update in list(_PENDING):
        update._apply_after(optimizer)


_PENDING: WeakKeyDictionary[TeacherUpdate, tuple[TeacherObjective, Any]] = WeakKeyDictionary()
register_optimizer_step_post_hook(_apply_pending_updates)
