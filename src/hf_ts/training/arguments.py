"""Training arguments, with defaults that suit small time series models."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

import torch
from transformers import TrainingArguments

from hf_ts.validation import check_range

DEFAULT_MAX_STEPS = 1000
_MAX_BATCH_SIZE = 65_536


@dataclass
class TimeSeriesTrainingArguments(TrainingArguments):
    """`TrainingArguments` with a budget of 1,000 steps unless `max_steps` or `num_train_epochs` is given.

    Without a launcher, training uses one device: a GPU, or else the CPU. MPS is never chosen, as it has no float64.

    Args:
        time_limit: Stop after this many seconds. Schedules then follow the elapsed time, and runs are not repeatable.
        num_evaluations: Evaluations in a run, besides that of step 0. The run ends with the best weights. With 0, only
            `eval_strategy` and `load_best_model_at_end` apply.
        patience: Stop after this many evaluations without improvement; 0 never stops early.
        ema_decay: Evaluate and keep a moving average of the weights with this decay; 0 disables the average.
        save_seconds: Interval between checkpoints in `output_dir`, to resume from; None disables them.
        device_index: The GPU to train on without a launcher; None is the first.
        description: Label of the progress bar.
    """

    time_limit: float | None = None
    num_evaluations: int = 10
    patience: int = 0
    ema_decay: float = 0.0
    save_seconds: float | None = None
    device_index: int | None = None
    description: str = "Training"

    num_train_epochs: float = -1.0
    per_device_train_batch_size: int = 256
    per_device_eval_batch_size: int = 1024
    learning_rate: float = 1e-3
    lr_scheduler_type: str = "cosine"
    warmup_steps: float = 0.05
    save_strategy: str = "no"
    save_total_limit: int | None = 2
    logging_steps: float = 50
    logging_nan_inf_filter: bool = False
    label_names: list[str] | None = field(default_factory=lambda: ["future_values"])
    report_to: str | list[str] | None = "none"
    ddp_find_unused_parameters: bool | None = True
    hub_private_repo: bool | None = True

    def __post_init__(self) -> None:
        check_range("per_device_train_batch_size", self.per_device_train_batch_size, 1, _MAX_BATCH_SIZE)
        check_range("per_device_eval_batch_size", self.per_device_eval_batch_size, 1, _MAX_BATCH_SIZE)
        check_range("learning_rate", self.learning_rate, 0.0, 100.0)
        check_range("ema_decay", self.ema_decay, 0.0, 0.99999)
        check_range("num_evaluations", self.num_evaluations, 0, 10**6)
        check_range("patience", self.patience, 0)
        self.max_steps: int
        if self.max_steps < 0 and self.num_train_epochs < 0:
            self.max_steps = DEFAULT_MAX_STEPS
        self.use_cpu: bool = self.use_cpu or torch.backends.mps.is_available()
        self.dataloader_pin_memory: bool = self.dataloader_pin_memory and torch.cuda.is_available()
        super().__post_init__()

    @classmethod
    def from_arguments(cls, arguments: TrainingArguments) -> Self:
        """Return a copy of other `TrainingArguments`. Plain ones keep their meaning: they add no evaluations."""
        names = [each.name for each in fields(cls) if each.init and hasattr(arguments, each.name)]
        values: dict[str, Any] = {"num_evaluations": 0} | {name: getattr(arguments, name) for name in names}
        return cls(**values)

    @property
    def n_gpu(self) -> int:
        """At most 1, so that `Trainer` does not use `nn.DataParallel`."""
        return min(1, super().n_gpu)

    @property
    def device(self) -> torch.device:
        device = super().device
        if self.device_index is None or device.type != "cuda" or self.world_size > 1:
            return device
        torch.cuda.set_device(self.device_index)  # accelerate moves tensors to the current device.
        return torch.device("cuda", self.device_index)


@dataclass
class ForecastTrainingArguments(TimeSeriesTrainingArguments):
    """The arguments of `Forecaster`'s training.

    Args:
        validation_windows: Maximum number of held-out windows used to select weights, blend and calibrate.
        origin_span: Train only on this many of each series' latest origins; None uses all.
        refit_share: After selection, continue training with the held-out rows for this fraction of the steps taken.
    """

    validation_windows: int = 4096
    origin_span: int | None = None
    refit_share: float = 0.25

    def __post_init__(self) -> None:
        check_range("validation_windows", self.validation_windows, 1, 10**6)
        check_range("refit_share", self.refit_share, 0.0, 10.0)
        if self.origin_span is not None:
            check_range("origin_span", self.origin_span, 1)
        super().__post_init__()
