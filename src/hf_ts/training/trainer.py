"""The `Trainer` subclass that every model is trained with."""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from accelerate.state import AcceleratorState
from accelerate.utils import broadcast
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import PrinterCallback, ProgressCallback, TrainerControl, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, TrainOutput, unwrap_peft_model
from transformers.utils import CONFIG_NAME

from hf_ts.data.standardising import standardised
from hf_ts.data.windows import Batch, Windows
from hf_ts.errors import InputError
from hf_ts.models.checkpoint_io import read_config_fields
from hf_ts.models.forecasting import ForecastModel
from hf_ts.models.migration import FORMAT_VERSION
from hf_ts.models.winots import WinoTSForPreTraining, WinoTSModel
from hf_ts.models.winots.objectives import TeacherObjective
from hf_ts.training.arguments import TimeSeriesTrainingArguments
from hf_ts.training.callbacks import BestWeightsCallback, BudgetCallback
from hf_ts.training.data_loading import (
    BatchSource,
    RandomBatches,
    build_forecast_windows,
    build_pretraining_windows,
    collate_windows,
    read_whole_series,
)
from hf_ts.training.pushing import PushingTrainer

_TEXT_ONLY_ARGUMENTS = ("neftune_noise_alpha", "use_liger_kernel")
_SPEED_METRICS = ("runtime", "_per_second", "preparation_time", "windows", "epoch")


class TimeSeriesTrainer(PushingTrainer):
    """A `transformers.Trainer` for time series models. It takes the same arguments.

    A dataset is `Windows`, any map-style dataset of windows, or a `SeriesSet` or `datasets.Dataset` of whole series.
    `eval_loss` is the model's `selection_loss` if it has one. With `TimeSeriesTrainingArguments` a run ends with its
    best weights, those of step 0 included; plain `TrainingArguments` mean what they do in transformers.

    Attributes:
        best_weights: The callback that holds the latest run's `best_step` and `best_loss`.
    """

    arguments_class: type[TimeSeriesTrainingArguments] = TimeSeriesTrainingArguments
    args: TimeSeriesTrainingArguments
    control: TrainerControl
    data_collator: Any
    train_dataset: Any
    label_names: list[str]

    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: Callable | None = None,
        *positional: Any,
        **kwargs: Any,
    ) -> None:
        is_plain = args is not None and not isinstance(args, TimeSeriesTrainingArguments)
        if not isinstance(args, self.arguments_class):
            args = self.arguments_class() if args is None else self.arguments_class.from_arguments(args)
        for name in _TEXT_ONLY_ARGUMENTS:
            if getattr(args, name):
                raise InputError(f"`{name}` applies to language models only. Leave it unset.")
        if not args.accelerator_config.use_configured_state:
            AcceleratorState._reset_state()  # It holds the previous run's precision, and would refuse another.
        if kwargs.get("callbacks") is not None:
            kwargs["callbacks"] = list(kwargs["callbacks"])
        super().__init__(model, args, data_collator or collate_windows, *positional, **kwargs)

        base_model = unwrap_peft_model(self.model)
        parameters = inspect.signature(base_model.forward).parameters
        if args.label_names in (None, ["future_values"]):
            self.label_names = [name for name in ("future_values", "labels") if name in parameters]
        self.can_return_loss = not self.label_names and not isinstance(base_model, WinoTSModel)
        if args.label_smoothing_factor and "labels" not in parameters:
            raise InputError(f"`label_smoothing_factor` needs class labels, which {type(base_model).__name__} has not.")
        if not is_plain:  # Both print logs on standard output, where a command's results go.
            self.remove_callback(PrinterCallback)
            self.remove_callback(ProgressCallback)
        self.best_weights = BestWeightsCallback()
        self.budget = BudgetCallback(lambda: self.eval_dataset is not None, show_progress=not is_plain)

    @property
    def progress(self) -> float:
        """The fraction of the budget that is used, from 0 to 1. Schedules should follow this instead of the step."""
        return self.budget.get_progress(self.state)

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train. `resume_from_checkpoint=True` resumes from the last complete checkpoint, if there is one."""
        checkpoint = _find_checkpoint(resume_from_checkpoint, Path(self.args.output_dir))
        evaluates_start = self.eval_dataset is not None and self.args.num_evaluations > 0
        self.best_weights = BestWeightsCallback(self.evaluate if evaluates_start else None, checkpoint)
        self.card_metrics = {}  # Scores from before this run no longer apply.
        for callback in (self.best_weights, self.budget):  # In this order, the budget excludes the first evaluation.
            self.remove_callback(type(callback))
            self.add_callback(callback)
        try:
            if self.args.max_steps > 0 or (self.args.max_steps < 0 and self.args.num_train_epochs > 0):
                output = super().train(checkpoint and str(checkpoint), *args, **kwargs)
                # With the autocast wrapper left on, the model would differ from its own checkpoint.
                self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
            else:
                output, self.is_in_train = TrainOutput(0, math.nan, {}), True
                self.best_weights.on_train_begin(self.args, model=self.model)
        finally:
            self.is_in_train = False
        self._broadcast_buffers()
        self.model.eval()
        if not all(weight.isfinite().all() for weight in self.best_weights.trainable.values()):
            raise InputError("Training diverged and left weights that are not finite. Set a lower `learning_rate`.")
        return output

    def get_train_dataloader(self) -> Any:
        """Draw batches with one gather each, unless an argument needs epochs or individual examples."""
        args = self.args
        dataset = self.train_dataset = self._build_windows(self.train_dataset, is_training=True)
        needs_epochs = args.max_steps < 0 or "epoch" in (args.eval_strategy, args.save_strategy, args.logging_strategy)
        needs_examples = self.data_collator is not collate_windows or args.train_sampling_strategy != "random"
        if not isinstance(dataset, BatchSource):
            return super().get_train_dataloader()
        if not len(dataset):
            raise InputError("`train_dataset` has no windows.")
        if needs_epochs or needs_examples:
            if not hasattr(dataset, "__getitem__"):
                raise InputError(f"A {type(dataset).__name__} has only random batches, so it needs a budget in steps.")
            return super().get_train_dataloader()
        seed = (args.seed if args.data_seed is None else args.data_seed, args.process_index)
        indices = range(args.max_steps * args.gradient_accumulation_steps)
        return RandomBatches(dataset.to(args.device), self._train_batch_size, seed, indices)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, RandomBatches):
            return replace(dataloader, indices=dataloader.indices[num_batches:])
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        dataset = self.eval_dataset if dataset is None else dataset
        windows = self._build_windows(dataset)
        return super().get_eval_dataloader(eval_dataset if windows is dataset else windows)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return super().get_test_dataloader(self._build_windows(test_dataset))

    def _build_windows(self, dataset: Any, is_training: bool = False) -> Any:
        """Return the windows of a dataset of whole series, or any other dataset unchanged."""
        if self.data_collator is not collate_windows or (series := read_whole_series(dataset)) is None:
            return dataset
        model = unwrap_peft_model(self.model)
        if isinstance(model, WinoTSForPreTraining):
            split_channels = not model.encoder.backbone.mixes_channels
            return build_pretraining_windows(standardised(series), model.config.context_length, split_channels)
        if "future_values" not in self.label_names:
            raise InputError(f"{type(model).__name__} needs a dataset of windows, in the column `past_values`.")
        if not (horizon := getattr(model.config, "prediction_length", None)):
            raise InputError("Windows of whole series need a horizon. Pass `prediction_length` to `from_pretrained`.")
        # Members of a stack read more steps than its network.
        length = model.get_history_length() if isinstance(model, ForecastModel) else model.config.context_length
        return build_forecast_windows(series, model.config.context_length, horizon, is_training, length)

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> Any:
        scheduler = super().create_scheduler(num_training_steps, optimizer)
        if self.args.time_limit and isinstance(scheduler, LambdaLR):

            def follow_elapsed_time(compute_factor: Callable[[float], float]) -> Callable[[int], float]:
                return lambda step: compute_factor(max(step, self.budget.time_fraction * num_training_steps))

            scheduler.lr_lambdas = [follow_elapsed_time(cast(Any, each)) for each in scheduler.lr_lambdas]
        return scheduler

    def compute_loss(self, model: nn.Module, inputs: Batch, return_outputs: bool = False, **kwargs: Any) -> Any:
        """Return the loss: in evaluation the model's `selection_loss`, which omits its auxiliary losses."""
        if self.compute_loss_func is not None and "future_values" in inputs:  # `Trainer` knows only `labels`.
            outputs = model(**inputs)
            loss = self.compute_loss_func(outputs, inputs["future_values"], **kwargs)
        else:
            loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **kwargs)
            loss = loss if model.training else outputs.get("selection_loss", loss)
        return (loss, outputs) if return_outputs else loss

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Return the metrics. During training they are those of the averaged weights, and select the best ones."""
        if eval_dataset is not None or metric_key_prefix != "eval":
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)
        if not self.is_in_train:
            metrics = super().evaluate(None, ignore_keys)
            self.card_metrics = _select_scores(metrics)
            return metrics
        with self.best_weights.use_average():
            metrics = super().evaluate(None, ignore_keys)
            if self._selects_best_weights():
                self.best_weights.record_metrics(self.args, metrics, self.state.global_step)
                if not self.best_weights.stale_count:
                    self.card_metrics = _select_scores(metrics)
        if self.state.global_step and 0 < self.args.patience <= self.best_weights.stale_count:
            self.control.should_training_stop = True
        return metrics

    def _selects_best_weights(self) -> bool:
        # A loss against a moving teacher does not measure the encoder: a random one can score best.
        has_teacher = isinstance(getattr(self.model, "objective", None), TeacherObjective)
        return not has_teacher and bool(self.args.num_evaluations or self.args.patience)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Compute a loss alone on `Windows` with one gather for each batch, and anything else as `Trainer` does."""
        self._broadcast_buffers()
        dataset = dataloader.dataset
        if not (prediction_loss_only and isinstance(dataset, Windows) and self.data_collator is collate_windows):
            return super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        if not len(dataset):
            raise InputError("`eval_dataset` has no windows.")
        metrics = {"loss": self._compute_mean_loss(dataset), "windows": len(dataset)}
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in metrics.items()}
        return EvalLoopOutput(predictions=None, label_ids=None, metrics=metrics, num_samples=len(dataset))

    @torch.no_grad()
    def _compute_mean_loss(self, windows: Windows) -> float:
        """Return the mean loss. The processes divide the batches without padding, so each window counts once."""
        args, batch_size = self.args, self.args.per_device_eval_batch_size
        windows, model = windows.to(args.device), self.model.eval()
        total = torch.zeros((), dtype=torch.float64, device=args.device)
        for start in range(0, len(windows), batch_size)[args.process_index :: args.world_size]:
            indices = np.arange(start, min(start + batch_size, len(windows)))
            total += self.compute_loss(model, windows.gather_batch(indices), num_items_in_batch=None) * len(indices)
        return self.accelerator.reduce(total, "sum").item() / len(windows)

    def _broadcast_buffers(self) -> None:
        """Give every process the running statistics of the first."""
        if self.args.world_size > 1:
            broadcast(list(self.model.buffers()))

    def floating_point_ops(self, inputs: Batch) -> int:
        return 0  # The estimate is for text, and iterates over every module at every step.

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        # `on_save` would be too late: it follows `trainer_state.json`, which marks a checkpoint as complete.
        try:
            super()._save_optimizer_and_scheduler(output_dir)
        except RuntimeError as error:  # How `torch.save` reports a full disk.
            raise OSError(f"Cannot write the run's state to {output_dir}. Check the free disk space.") from error
        if self.args.should_save:
            self.best_weights.save_state(Path(output_dir))


def _select_scores(metrics: dict[str, float]) -> dict[str, float]:
    return {key.removeprefix("eval_"): value for key, value in metrics.items() if not key.endswith(_SPEED_METRICS)}


def _find_checkpoint(resume_from_checkpoint: str | Path | bool | None, output_directory: Path) -> Path | None:
    if resume_from_checkpoint is True:
        # The state file is written last, so an interrupted checkpoint lacks it or has an empty one.
        state_files = output_directory.glob("checkpoint-*/trainer_state.json")
        complete = [path.parent for path in state_files if path.stat().st_size]
        checkpoint = max(complete, key=lambda directory: int(directory.name.split("-")[1]), default=None)
    else:
        checkpoint = Path(resume_from_checkpoint) if resume_from_checkpoint else None
    # `Trainer` loads weights by name, without migration, and only warns of those that it does not find.
    has_config = checkpoint is not None and (checkpoint / CONFIG_NAME).exists()
    if has_config and (version := read_config_fields(str(checkpoint)).get("format_version")) != FORMAT_VERSION:
        raise InputError(
            f"{checkpoint} has format version {version}, so its run cannot be resumed. Open it with `from_pretrained` "
            "and start a new run."
        )
    return checkpoint
