"""Pre-training a WinoTS encoder, with the schedules of the paper's Appendix D.1."""

import math
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback, TrainerState
from transformers.trainer_utils import TrainOutput

from hf_ts.data.series import SeriesSet
from hf_ts.data.standardising import standardised
from hf_ts.data.windows import Batch, Windows
from hf_ts.models.winots import WinoTSForPreTraining
from hf_ts.models.winots.objectives import Distillation
from hf_ts.models.winots.synthetic import synthetic_corpus
from hf_ts.models.winots.teacher_update import TIME_CONSTANTS_PER_RUN
from hf_ts.training.arguments import TimeSeriesTrainingArguments
from hf_ts.training.data_loading import build_pretraining_windows as pretraining_windows
from hf_ts.training.trainer import TimeSeriesTrainer
from hf_ts.validation import check_range

PAPER_EPOCHS = 80
COLLAPSE_INFORMATION = 0.1
# Until the center has converged, the statistics of every run resemble a collapse.
_CENTER_WARMUP_STEPS = 50
_SYNTHETIC_VALUES = 2**20


@dataclass
class DistillationArguments(TimeSeriesTrainingArguments):
    """The paper counts its schedules in epochs, out of 80. Here they are those fractions of the budget.

    Args:
        final_weight_decay: End value of the cosine schedule that starts at `weight_decay`.
        teacher_momentum: Start value of the cosine schedule to 1 (0.9996 in the paper). None scales it to the run's
            length, because with the paper's value the teacher of a short run would stay near its initialization.
        teacher_temperature, final_teacher_temperature: Endpoints of the teacher's linear schedule. Lower is sharper.
        temperature_warmup_fraction: Fraction of the run that this schedule takes.
        frozen_prototypes_fraction: Fraction of the run before the prototypes start to learn.
        synthetic_share: Fraction of the windows that come from a synthetic corpus and not from the data (Appendix F).
    """

    final_weight_decay: float = 0.1
    teacher_momentum: float | None = None
    teacher_temperature: float = 0.06
    final_teacher_temperature: float = 0.04
    temperature_warmup_fraction: float = 5 / PAPER_EPOCHS
    frozen_prototypes_fraction: float = 1 / PAPER_EPOCHS
    synthetic_share: float = 0.0

    description: str = "Pre-training"
    per_device_train_batch_size: int = 128
    learning_rate: float = 2e-3
    lr_scheduler_type: str = "cosine_with_min_lr"
    lr_scheduler_kwargs: dict[str, Any] | str | None = field(default_factory=lambda: {"min_lr": 1e-6})
    warmup_steps: float = 3 / PAPER_EPOCHS
    weight_decay: float = 0.04
    max_grad_norm: float = 3.0
    label_names: list[str] | None = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.teacher_momentum is not None:
            check_range("teacher_momentum", self.teacher_momentum, 0.0, 0.999999)
        for name in ("synthetic_share", "temperature_warmup_fraction", "frozen_prototypes_fraction"):
            check_range(name, getattr(self, name), 0.0, 1.0)
        for name in ("teacher_temperature", "final_teacher_temperature"):
            check_range(name, getattr(self, name), 1e-6)

    def compute_weight_decay(self, progress: float) -> float:
        return interpolate_cosine(self.weight_decay, self.final_weight_decay, progress)

    def compute_momentum(self, progress: float, run_length: float) -> float:
        scaled = max(0.0, 1 - TIME_CONSTANTS_PER_RUN / run_length)
        return interpolate_cosine(scaled if self.teacher_momentum is None else self.teacher_momentum, 1.0, progress)

    def compute_temperature(self, progress: float) -> float:
        endpoints = [self.teacher_temperature, self.final_teacher_temperature]
        return float(np.interp(progress, [0, self.temperature_warmup_fraction], endpoints))


def interpolate_cosine(start: float, end: float, progress: float) -> float:
    """Return the value of a half cosine from `start` at `progress` 0 to `end` at 1."""
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


class DistillationTrainer(TimeSeriesTrainer):
    """Trains `WinoTSForPreTraining` under any of its objectives.

    Every schedule is a function of the progress, and the teacher and center are saved with the model, so a resumed run
    ends with the weights of an uninterrupted one.

    Attributes:
        teacher_figures: The last step's entropy, prototypes in use and information; also logged beside the loss.
    """

    args: DistillationArguments

    arguments_class = DistillationArguments

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.teacher_figures: dict[str, float] = {}
        self.add_callback(_ScheduleCallback(self))
        torch.manual_seed(self.args.seed + self.args.process_index)  # Otherwise every process draws the same noise.

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        output = super().train(*args, **kwargs)
        information = self.teacher_figures.get("teacher_information", math.inf)
        is_warmed_up = self.state.global_step >= _CENTER_WARMUP_STEPS
        if is_warmed_up and information < COLLAPSE_INFORMATION and self.is_world_process_zero():
            warnings.warn(
                f"The teacher has collapsed: it gives every window nearly the same distribution ({information:.3f} "
                "nats of information). Check that the series vary, or lower `final_teacher_temperature`.",
                stacklevel=2,
            )
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs | self.teacher_figures if "loss" in logs else logs, start_time)


class _ScheduleCallback(TrainerCallback):
    """Sets the weight decay and the teacher's temperature and momentum for each step."""

    def __init__(self, trainer: DistillationTrainer) -> None:
        self.trainer = trainer

    def on_step_begin(self, args: DistillationArguments, state: TrainerState, *_: Any, model: Any, **__: Any) -> None:
        progress = self.trainer.progress
        # The first group holds the weights that decay, and the second the biases and norms.
        self.trainer.optimizer.param_groups[0]["weight_decay"] = args.compute_weight_decay(progress)
        run_length = state.global_step / progress if progress else state.max_steps  # Shorter under a time limit.
        model.teacher_update.momentum = args.compute_momentum(progress, run_length)
        if isinstance(model.objective, Distillation):
            model.objective.teacher_temperature = args.compute_temperature(progress)

    def on_pre_optimizer_step(self, args: DistillationArguments, *_: Any, model: Any, **__: Any) -> None:
        if isinstance(model.objective, Distillation) and self.trainer.progress < args.frozen_prototypes_fraction:
            model.objective.student_head.prototypes.grad = None

    def on_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
        model.teacher_update.momentum = None  # The scheduled value applies to one step.
        self.trainer.teacher_figures = {name: value.item() for name, value in model.teacher_update.statistics.items()}


@dataclass
class WindowMixture:
    """Windows of the data and of a synthetic corpus. Each window of a sample is synthetic with `probability`."""

    data: Windows
    synthetic: Windows
    probability: float

    def __len__(self) -> int:
        return len(self.data)

    def to(self, device: torch.device) -> WindowMixture:
        return WindowMixture(self.data.to(device), self.synthetic.to(device), self.probability)

    def sample(self, generator: np.random.Generator, size: int) -> Batch:
        count = generator.binomial(size, self.probability)
        batches = self.data.sample(generator, size - count), self.synthetic.sample(generator, count)
        return {"past_values": torch.cat([batch["past_values"] for batch in batches])}


def pretrain(
    model: WinoTSForPreTraining,
    series: SeriesSet,
    args: DistillationArguments,
    resume: bool = False,
    callbacks: list[TrainerCallback] | None = None,
) -> dict[str, float]:
    """Pre-train `model` in place on series that are already standardized, and return a summary of the run."""
    context, split_channels = model.config.context_length, not model.encoder.backbone.mixes_channels
    windows = pretraining_windows(series, context, split_channels)
    source: Windows | WindowMixture = windows
    if args.synthetic_share:
        length = max(512, 2 * context)
        channels = 1 if split_channels else series.num_channels
        count = max(1, _SYNTHETIC_VALUES // (length * channels))
        corpus = standardised(synthetic_corpus(count, length, args.seed, channels))
        source = WindowMixture(windows, pretraining_windows(corpus, context, split_channels), args.synthetic_share)
    trainer = DistillationTrainer(model, args, train_dataset=source, callbacks=callbacks)
    output = trainer.train(resume_from_checkpoint=resume or None)
    return {"steps": output.global_step, **trainer.teacher_figures}
