"""The callbacks of `TimeSeriesTrainer`: the best weights, and the step or time budget."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn
from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState

from hf_ts.errors import InputError
from hf_ts.training.arguments import TimeSeriesTrainingArguments

_STATE_NAME = "best_weights.safetensors"


class BestWeightsCallback(TrainerCallback):
    """Keeps in memory a moving average of the trainable weights and the best weights, and restores them at the end.

    Attributes:
        best_loss: The lowest value of `metric_for_best_model` (by default the loss), negated if `greater_is_better`.
        best_step: The step of that evaluation.
        stale_count: Evaluations since then.
    """

    def __init__(self, evaluate: Callable[[], Any] | None = None, checkpoint: Path | None = None) -> None:
        """`evaluate` scores the weights of step 0, unless the run resumes from `checkpoint`."""
        self.evaluate, self.checkpoint = evaluate, checkpoint
        self.trainable: dict[str, Tensor] = {}
        self.tracked: dict[str, Tensor] = {}
        self.average: dict[str, Tensor] = {}
        self.best: dict[str, Tensor] = {}
        self.best_loss, self.best_step, self.stale_count = math.inf, 0, 0

    def on_train_begin(self, args: TimeSeriesTrainingArguments, *_: Any, model: nn.Module, **__: Any) -> None:
        if self.tracked:  # `auto_find_batch_size` restarts the loop.
            return
        self.trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        # Buffers such as running statistics belong to the weights that they were evaluated with.
        self.tracked = self.trainable | dict(model.named_buffers())
        self.average = _clone_tensors(self.trainable) if args.ema_decay else {}
        if self.checkpoint is not None and (self.checkpoint / _STATE_NAME).exists():
            self._load_state(self.checkpoint)
        elif self.evaluate is not None:
            self.evaluate()

    def on_step_end(self, args: TimeSeriesTrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if self.average:
            # The decay warms up, so that the initial weights do not dominate the average.
            decay = min(args.ema_decay, state.global_step / (state.global_step + 4))
            get_ema_multi_avg_fn(decay)(list(self.average.values()), list(self.trainable.values()), state.global_step)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._assign_tensors(self.best or self.average)

    @contextmanager
    def use_average(self) -> Iterator[None]:
        """Replace the model's weights by their moving average inside the block."""
        current = _clone_tensors({name: self.trainable[name] for name in self.average})
        self._assign_tensors(self.average)
        try:
            yield
        finally:
            self._assign_tensors(current)

    def record_metrics(self, args: TimeSeriesTrainingArguments, metrics: Mapping[str, float], step: int) -> None:
        """Keep a copy of the model's current weights if `metrics` are the best so far."""
        key = f"eval_{(args.metric_for_best_model or 'loss').removeprefix('eval_')}"
        if key not in metrics:
            raise InputError(
                f"Evaluation gives no {key!r}. Set `metric_for_best_model` to one of: {', '.join(metrics)}."
            )
        loss = -metrics[key] if args.greater_is_better else metrics[key]
        self.stale_count += 1
        if loss < self.best_loss:
            self.best, self.best_loss, self.best_step, self.stale_count = _clone_tensors(self.tracked), loss, step, 0

    def save_state(self, checkpoint: Path) -> None:
        """Write what a resumed run needs into the directory `checkpoint`."""
        tensors = {
            f"{group}/{name}": value for group in ("average", "best") for name, value in getattr(self, group).items()
        }
        tensors["counters"] = torch.tensor([self.best_loss, self.best_step, self.stale_count], dtype=torch.float64)
        save_file(tensors, checkpoint / _STATE_NAME)

    def _load_state(self, checkpoint: Path) -> None:
        tensors = load_file(checkpoint / _STATE_NAME)
        self.best_loss, best_step, stale_count = tensors.pop("counters").tolist()
        self.best_step, self.stale_count = int(best_step), int(stale_count)
        for key, value in tensors.items():
            group, name = key.split("/", 1)
            getattr(self, group)[name] = value.to(self.tracked[name].device)

    @torch.no_grad()
    def _assign_tensors(self, tensors: dict[str, Tensor]) -> None:
        for name, value in tensors.items():
            self.tracked[name].copy_(value)


def _clone_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: value.detach().clone(memory_format=torch.contiguous_format) for name, value in tensors.items()}


class BudgetCallback(TrainerCallback):
    """Applies `time_limit`, `num_evaluations` and `save_seconds`, and shows a progress bar.

    Attributes:
        time_fraction: The fraction of `time_limit` that has elapsed.
    """

    def __init__(self, has_eval_dataset: Callable[[], bool], show_progress: bool) -> None:
        self.has_eval_dataset, self.show_progress = has_eval_dataset, show_progress
        self.time_fraction = 0.0

    def get_progress(self, state: TrainerState) -> float:
        """Return the fraction of the budget that is used, from 0 to 1."""
        return min(1.0, max(state.global_step / max(1, state.max_steps), self.time_fraction))

    def on_train_begin(self, args: TimeSeriesTrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        self.start_time = self.save_time = time.monotonic()
        self.time_fraction = 0.0
        self.evaluation_count = self._count_due_evaluations(args, state)
        is_hidden = args.disable_tqdm or not (self.show_progress and state.is_world_process_zero)
        # `disable=None` hides the bar when standard error is not a terminal.
        self.bar = tqdm(
            desc=args.description,
            total=state.max_steps,
            initial=state.global_step,
            disable=is_hidden or None,
            leave=False,
        )

    def on_step_end(
        self, args: TimeSeriesTrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        now = time.monotonic()
        elapsed, since_save = now - self.start_time, now - self.save_time
        if args.world_size > 1 and (args.time_limit or args.save_seconds is not None):
            elapsed, since_save = broadcast(torch.tensor([elapsed, since_save], device=args.device)).tolist()
        if args.time_limit:
            self.time_fraction = min(1.0, elapsed / args.time_limit)
            control.should_training_stop |= self.time_fraction == 1
        progress = self.get_progress(state)
        if args.save_seconds is not None and since_save >= args.save_seconds and progress < 1:
            control.should_save, self.save_time = True, now
        due_count = self._count_due_evaluations(args, state)
        control.should_evaluate |= due_count > self.evaluation_count and self.has_eval_dataset()
        self.evaluation_count = due_count
        self.bar.update(round(progress * state.max_steps) - self.bar.n)

    def on_evaluate(self, *args: Any, metrics: Mapping[str, float], **_: Any) -> None:
        if hasattr(self, "bar") and "eval_loss" in metrics:
            self.bar.set_postfix_str(f"validation loss {metrics['eval_loss']:.4g}")

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.bar.close()

    def _count_due_evaluations(self, args: TimeSeriesTrainingArguments, state: TrainerState) -> int:
        return int(self.get_progress(state) * args.num_evaluations + 1e-9)
