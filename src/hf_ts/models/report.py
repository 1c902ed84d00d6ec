"""The record of a training run that a config stores as `training_summary`."""

from typing import Any, TypedDict


class DataSummary(TypedDict, total=False):
    """The size of the training data.

    Attributes:
        series, channels, rows: Counts in the training table.
        spikes: Isolated extreme values that were treated as missing.
    """

    series: int
    channels: int
    rows: int
    spikes: int


class TrainingReport(TypedDict, total=False):
    """Plain JSON whose keys are identifiers at every depth. A card or a command turns them into display text.

    Attributes:
        task: Name of the task class that ran the fit.
        components: Names of the components that have weight in the model's output, such as `ridge` or `winots`.
        base_model: Hub id of the checkpoint that training started from.
        data: The size of the training data.
        run: Values that the fit chose or measured. Each task declares the keys in a `TypedDict` of its own.
        validation: One row for the model and one for each baseline: `model`, then held-out scores by metric name.
        blend: The weight of each member of an ensemble.
        covariate_effects: The size of each covariate's effect on a forecast.
        notes: Sentences on how to read the results.
        pretraining: Statistics of the pre-training phase.
        settings: The preset, the seed and the user's settings, without any that could be a path or a secret.
        versions: The version of each main package.
    """

    task: str
    components: list[str]
    base_model: str
    data: DataSummary
    run: Any
    validation: list[dict[str, Any]]
    blend: dict[str, float]
    covariate_effects: list[Any]
    notes: list[str]
    pretraining: dict[str, float]
    settings: dict[str, Any]
    versions: dict[str, str]
