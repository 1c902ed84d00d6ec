"""Pretraining of the `base` checkpoint on synthetic series."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from hf_ts.training.arguments import TimeSeriesTrainingArguments
from hf_ts.training.trainer import TimeSeriesTrainer

MOMENTUM = 0.95


@dataclass
class BasePretrainingArguments(TimeSeriesTrainingArguments):
    """The settings of the `base` checkpoint. The batch size counts long series; batches of short ones are larger."""

    max_steps: int = 4448
    per_device_train_batch_size: int = 16
    learning_rate: float = 2.5e-3
    weight_decay: float = 0.03
    lr_scheduler_type: str = "linear"
    warmup_steps: float = 0.02
    description: str = "Pretraining"
    report_to: None | str | list[str] = "none"  # noqa: RUF036  `HfArgumentParser` requires this order.


def orthogonalize(matrices: Tensor) -> Tensor:
    """Move the singular values of `(count, rows, columns)` toward 1 by five Newton-Schulz iterations."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), matrices, beta=3.4445)
    return matrices


class MuonWithAdamW(AdamW):
    """Muon (Jordan et al., 2024) for the weights of hidden linear layers, and AdamW for all other parameters.

    `torch.optim.Muon` iterates in bfloat16, which takes seconds a step on a CPU that emulates it, and on one matrix
    at a time. This class iterates in float32, on all matrices of one shape together.
    """

    def __init__(self, model: nn.Module, learning_rate: float, weight_decay: float) -> None:
        groups: dict[tuple[int, ...], list[Tensor]] = {(): []}
        for name, parameter in model.named_parameters():
            is_hidden = parameter.ndim == 2 and name.endswith(".weight") and "readout" not in name
            groups.setdefault(tuple(parameter.shape) if is_hidden else (), []).append(parameter)
        parameter_groups = [
            {"params": group, "weight_decay": weight_decay * bool(shape)} for shape, group in groups.items()
        ]
        super().__init__(parameter_groups, learning_rate, betas=(0.9, 0.98), fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        # One batch with a non-finite gradient must not end the run. Zeroing it needs no device synchronization.
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.nan_to_num_(0.0, 0.0, 0.0)
        for group in self.param_groups[1:]:
            weights = group["params"]
            gradients = torch.stack([torch.zeros_like(each) if each.grad is None else each.grad for each in weights])
            if not (state := self.state[weights[0]]):
                state |= {"momentum": torch.zeros_like(gradients), "step": torch.zeros(())}  # AdamW loads `step`.
            momentum = state["momentum"]
            updates = orthogonalize(gradients.lerp(momentum.lerp_(gradients, 1 - MOMENTUM), MOMENTUM))
            # This factor gives the update the root mean square that is typical of AdamW.
            step_size = group["lr"] * 0.2 * max(weights[0].shape) ** 0.5
            for weight, update in zip(weights, updates, strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=step_size)
                weight.grad = None  # AdamW skips a parameter without a gradient.
        super().step()


class BasePretrainer(TimeSeriesTrainer):
    """Trains a `CurveTransformerForPrediction` on `SyntheticSeries`, which are generated on the training device."""

    def create_optimizer(self, model: nn.Module | None = None) -> Optimizer:
        self.optimizer: Optimizer = self.optimizer or MuonWithAdamW(
            model or self.model, self.args.learning_rate, self.args.weight_decay
        )
        return self.optimizer
