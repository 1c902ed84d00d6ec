"""Fine-tuning of the pretrained `base` model on a table's series."""

from collections.abc import Sequence

import numpy as np

from hf_ts.data.series import SeriesSet
from hf_ts.data.windows import Windows
from hf_ts.models.curve_transformer import CurveTransformerForPrediction
from hf_ts.models.curve_transformer.head import MAX_STEPS
from hf_ts.tasks.run_context import RunContext
from hf_ts.training.arguments import TimeSeriesTrainingArguments
from hf_ts.training.trainer import TimeSeriesTrainer

DEFAULT_ARGUMENTS = {
    "max_steps": 200,
    "learning_rate": 2e-4,
    "per_device_train_batch_size": 32,
    "per_device_eval_batch_size": 64,
    "num_evaluations": 4,
    "description": "Fine-tuning",
}
MAX_VALIDATION_WINDOWS = 256


def fine_tune_base(
    run_context: RunContext,
    model: CurveTransformerForPrediction,
    series: SeriesSet,
    horizon: int,
    season_lengths: Sequence[float],
) -> TimeSeriesTrainer | None:
    """Train `model` in place, and keep the weights with the lowest validation loss, which may be the initial ones.

    The end of each series (a horizon or a tenth of its length, whichever is longer, and at most a third) is held out.
    All of `series.covariates` must be numeric and known in advance.

    Returns:
        The trainer, or None if no series has the 6 rows that a training and a validation window require.
    """
    model.config.season_lengths = [float(length) for length in season_lengths]
    lengths, horizon = series.lengths, min(horizon, MAX_STEPS)
    train_lengths = lengths - np.minimum(np.maximum(horizon, lengths // 10), lengths // 3) * (lengths >= 6)
    if (train_lengths == lengths).all():
        return None
    sizes = min(model.config.context_length, int(lengths.max())), horizon
    first_origins = np.clip(train_lengths // 3, 1, model.config.context_length)
    training = Windows(series.head(train_lengths), *sizes, first_origins, train_lengths, split_channels=True)
    # Validation windows are complete, except in a series whose held-out part is shorter than `horizon`.
    stop = np.minimum(np.maximum(lengths - horizon, train_lengths) + 1, lengths)
    validation = Windows(series, *sizes, train_lengths, stop, split_channels=True).subsample(MAX_VALIDATION_WINDOWS)
    trainer = TimeSeriesTrainer(
        model,
        run_context.build_training_arguments(TimeSeriesTrainingArguments, DEFAULT_ARGUMENTS),
        train_dataset=training,
        eval_dataset=validation,
        callbacks=run_context.get_callbacks(),
    )
    trainer.train(resume_from_checkpoint=run_context.resume)
    return trainer
