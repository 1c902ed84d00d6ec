"""The config fields that every forecaster has."""

import re
from typing import Any

from hf_ts.data.limits import MAX_HORIZON
from hf_ts.errors import InputError, format_option
from hf_ts.layers.calendar_features import CALENDAR_FEATURES
from hf_ts.layers.losses import POINT_LOSSES
from hf_ts.models.configuration import MAX_CONTEXT, TimeSeriesConfig
from hf_ts.validation import check_choice, check_range

DEFAULT_QUANTILE_LEVELS = (0.1, 0.5, 0.9)
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+", re.ASCII)


class ForecastConfig(TimeSeriesConfig):
    """The fields of `ForecastModel`.

    Args:
        prediction_length: Steps that one forward pass forecasts. `roll_out` extends the forecast autoregressively.
        season_length: Steps in a season, or 1. Used by gap filling, interval widths and the statistical ensemble.
        use_anchor: Train the network on the residual of the ridge forecaster (our choice; no paper has it).
        use_experts: Make the statistical ensemble a member of the stack (our choice, as are all further members).
        use_lag_regression, use_base: Likewise for lag regression and the pretrained `base` model.
        base_config: The architecture of the stored copy of `base`, as fields of `CurveTransformerConfig`.
        external_model, external_revision: The Hub id and commit of a Chronos-2 model that is a member, or None.
        season_lengths: Up to two increasing season lengths for lag regression and `base`, such as 7 and 365.2425.
        lag_context_length: Steps of history that lag regression reads.
        calendar_features: The keys of `CALENDAR_FEATURES` that lag regression reads from `future_times`.
        mask_spikes: Treat an isolated value far outside the range of its window as missing (our choice).
        remove_level_shifts: Move the history before a lasting jump to the new level, unless there are known
            covariates, which could explain the jump (our choice).
        loss: `mae` and `wmape` make the point forecast a median, and `mse` makes it a mean.
        loss_unit: The divisor of a series' errors in training: its seasonal-naive error (`naive`), its standard
            deviation (`std`), or 1 (`none`), with which the largest series dominate the loss.
        quantile_levels: Levels of `quantile_outputs`, unless a call passes others.
        step_correlations: The correlation of the errors within the first 2-3, 4-7, 8-15... steps, for running totals.
        covariates: Name, role and category levels of each covariate, in the order of the covariate tensors.
        non_negative: For each training channel, whether it had no negative value. Its forecast is then clipped at 0.
    """

    prediction_length: int = 24
    season_length: int = 1
    use_anchor: bool = True
    use_experts: bool = False
    use_lag_regression: bool = False
    use_base: bool = False
    base_config: dict[str, Any] | None = None
    external_model: str | None = None
    external_revision: str | None = None
    season_lengths: list[float] | None = None
    lag_context_length: int = 64
    calendar_features: list[str] | None = None
    mask_spikes: bool = False
    remove_level_shifts: bool = False
    loss: str = "mae"
    loss_unit: str = "std"
    quantile_levels: list[float] | None = None
    step_correlations: list[float] | None = None
    covariates: list[Any] | None = None
    non_negative: list[bool] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        self.quantile_levels = self.quantile_levels or list(DEFAULT_QUANTILE_LEVELS)
        check_range("prediction_length", self.prediction_length, 1, MAX_HORIZON)
        check_range("season_length", self.season_length, 1, MAX_CONTEXT)
        check_range("lag_context_length", self.lag_context_length, 1, MAX_CONTEXT)
        season_lengths = self.season_lengths or []
        for season_length in season_lengths:
            check_range("season_lengths", season_length, 1.5, float(MAX_CONTEXT))
        if len(season_lengths) > 2 or season_lengths != sorted(set(season_lengths)):
            raise InputError(f"`season_lengths` is {season_lengths}, but it must list at most two increasing lengths.")
        for correlation in self.step_correlations or ():
            check_range("step_correlations", correlation, 0.0, 1.0)
        for name in self.calendar_features or ():
            check_choice("calendar_features", name, CALENDAR_FEATURES)
        if self.external_model is not None and not _HUB_ID.fullmatch(str(self.external_model)):
            raise InputError(
                f"{format_option('ensemble_with')} is {self.external_model!r}, but it must be the id of a Hub "
                "repository, such as amazon/chronos-2."
            )
        check_choice("loss", self.loss, POINT_LOSSES)
        check_choice("loss_unit", self.loss_unit, ("naive", "std", "none"))

    @property
    def point_is_median(self) -> bool:
        return self.loss != "mse"
