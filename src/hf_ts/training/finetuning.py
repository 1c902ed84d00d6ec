"""Fine-tuning a WinoTS forecaster with the optimizers of the paper's Appendix D.2."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from hf_ts.training.arguments import ForecastTrainingArguments
from hf_ts.training.distillation import interpolate_cosine
from hf_ts.training.trainer import TimeSeriesTrainer
from hf_ts.validation import check_choice


@dataclass
class FineTuningArguments(ForecastTrainingArguments):
    """The schedule is always one cycle, which rises for `warmup_steps` (a fraction, or a number of steps).

    Args:
        optimizer: `adam`, or `prodigy`, which finds its own step size and so does not read `learning_rate`.
        d_coef: Multiplies the step size that Prodigy finds. The paper uses 0.5 or 1.
    """

    optimizer: str = "adam"
    d_coef: float = 1.0
    warmup_steps: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("optimizer", self.optimizer, ("adam", "prodigy"))


def compute_one_cycle_factor(step: float, peak_step: int, last_step: int) -> float:
    """Return the rate of torch's `OneCycleLR` over its peak. Unlike that class, it can follow a time limit."""
    if step < peak_step:
        return interpolate_cosine(1 / 25, 1.0, step / peak_step)
    return interpolate_cosine(1.0, 1 / 25e4, min(1.0, (step - peak_step) / max(1, last_step - peak_step)))


class FineTuningTrainer(TimeSeriesTrainer):
    """Trains with Adam or Prodigy under a one-cycle schedule."""

    arguments_class = FineTuningArguments
    args: FineTuningArguments
    optimizer: Any
    lr_scheduler: Any

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            args, weights = self.args, [weight for weight in self.model.parameters() if weight.requires_grad]
            if args.optimizer == "prodigy":
                from prodigyopt import Prodigy

                self.optimizer = Prodigy(weights, weight_decay=args.weight_decay, d_coef=args.d_coef)
            else:
                self.optimizer = torch.optim.Adam(
                    weights, args.learning_rate, weight_decay=args.weight_decay, fused=True
                )
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> Any:
        if self.lr_scheduler is None:
            boundaries = max(0, self.args.get_warmup_steps(num_training_steps) - 1), num_training_steps - 1
            self.lr_scheduler = LambdaLR(
                optimizer or self.optimizer, lambda step: compute_one_cycle_factor(step, *boundaries)
            )
        return super().create_scheduler(num_training_steps, optimizer)
