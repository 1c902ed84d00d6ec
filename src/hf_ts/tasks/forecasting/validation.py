"""The members' forecasts on rolling origins, from which the stacking and the calibration are fitted."""

from collections.abc import Collection, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hf_ts import metrics
from hf_ts.data.statistics import find_first_negatives
from hf_ts.data.windows import Batch, Windows
from hf_ts.estimators.running_totals import KNOT_LEVELS, fit_correlations
from hf_ts.estimators.stacking import SampleSize, ValidationTargets, combine_points, list_baselines
from hf_ts.layers.quantiles import QuantileForecast
from hf_ts.models.forecasting import ForecastModel, compute_zero_threshold, constrain_forecast
from hf_ts.tasks.forecasting.prediction import (
    compute_inference_batch_size,
    cut_batch,
    find_non_negative_windows,
    read_long_history,
)
from hf_ts.tasks.forecasting.report import get_member_label


class RollingOrigins:
    """Validation windows and the forecasts of them. Each tensor has one row for each window and channel.

    Args:
        windows: Windows of the series before spike masking, with the divisors of the stack's loss as `loss_scale`.
        mase_scales: `(series, channels)` divisors of MASE.

    Attributes:
        forecasts: The result of `add_forecasts`, by member.
    """

    @torch.no_grad()
    def __init__(self, model: ForecastModel, windows: Windows, mase_scales: np.ndarray) -> None:
        self.model, self.windows = model.eval(), windows.to(model.device)
        self.forecasts: dict[str, QuantileForecast] = {}
        config, batches = model.config, []
        for batch in self._iterate_batches(()):
            history = model.preprocess_batch(batch)
            past_values = history.values.flatten(0, 1).cpu().numpy()
            naive = metrics.seasonal_naive(past_values, config.prediction_length, config.season_length)
            tensors = [
                batch["future_values"].mT.where(history.window.valid_mask[..., -1:], torch.nan),
                batch["loss_scale"][..., None],
                compute_zero_threshold(history.values),
                history.window.context_features,
            ]
            batches.append([*(tensor.flatten(0, 1) for tensor in tensors), torch.from_numpy(naive).to(model.device)])
        values, scales, self.zero_threshold, self.context_features, self.naive = map(
            torch.cat, zip(*batches, strict=True)
        )
        mask = find_non_negative_windows(find_first_negatives(windows.series), windows, np.arange(len(windows)))
        self.non_negative = torch.as_tensor(mask.reshape(-1, 1), device=model.device)
        threshold = self.zero_threshold * config.point_is_median
        constrain = partial(constrain_forecast, non_negative=self.non_negative, zero_threshold=threshold)
        series_indices, _, channels = windows.locate(np.arange(len(windows)))
        self.mase_scales = mase_scales[series_indices[:, None], channels].reshape(-1, 1)
        size = _compute_sample_size(windows, ~values.isnan().cpu().numpy())
        self.targets = ValidationTargets(values, scales, size, constrain, config.point_is_median)

    @torch.no_grad()
    def add_forecasts(self, members: Collection[str]) -> None:
        """Run `members` and the ridge forecaster, in eval mode."""
        model, batches = self.model.eval(), []
        for batch in self._iterate_batches(members):
            batch["past_values"] = model.adjust_levels(batch["past_values"])
            long_history = read_long_history(model, batch) if any(name in model.members for name in members) else None
            batches.append(model.run_members(members, model.preprocess_batch(batch), long_history))
        for name in batches[0]:
            parts = zip(*(batch[name] for batch in batches), strict=True)
            tensors = (None if part[0] is None else torch.cat(part).flatten(0, 1) for part in parts)
            self.forecasts[name] = QuantileForecast._make(tensors)

    def compute_member_losses(self, members: Collection[str]) -> dict[str, float]:
        """Return the loss of each of `list_baselines(members)`."""
        baselines = list_baselines(members).items()
        return {name: self.targets.compute_loss(combine_points(self.forecasts, weights)) for name, weights in baselines}

    def fit_calibration(self) -> None:
        """Fit the model's calibration to the errors of its stack."""
        point, offsets = self.model.stacking(self.forecasts)
        deciles = self._constrain_quantiles(point, offsets)
        tensors = self.targets.values, deciles, self.non_negative, self.context_features
        arrays = (tensor.cpu().numpy() for tensor in tensors)
        self.model.calibration.fit(*arrays, self.targets.size, is_precalibrated=self.model.config.use_base)

    def fit_step_correlations(self) -> list[float]:
        """Return `ForecastConfig.step_correlations` for the calibrated stack."""
        point, offsets = self.model.stacking(self.forecasts)
        offsets = self.model.calibration.compute_offsets(
            offsets, self.context_features, KNOT_LEVELS, point.new_zeros(1)
        )
        quantiles = self._constrain_quantiles(point, offsets).cpu().numpy()
        return fit_correlations(quantiles, self.targets.values.cpu().numpy(), self.targets.size.window_count)

    def get_stack_point(self) -> Tensor:
        return self.targets.constrain(combine_points(self.forecasts, self.model.stacking.get_point_weights()))

    def compute_zero_fraction(self) -> float:
        """Return the fraction of the stack's point forecasts that are 0."""
        return (self.get_stack_point() == 0).double().mean().item()

    def compute_scores(self, members: Collection[str]) -> list[dict]:
        """Return the report's `validation` rows: the stack, the two baselines, then the other members."""
        constrain, config = self.targets.constrain, self.model.config
        points = {"this model": self.get_stack_point(), "linear-anchor": constrain(self.forecasts["ridge"].point)}
        points["seasonal-naive"] = self.naive
        for name, weights in list_baselines(members).items():
            if name not in ("ridge", "seasonal_naive") and len(members) > 1:
                points[get_member_label(config, name)] = constrain(combine_points(self.forecasts, weights))
        target, scales = self.targets.values.cpu().numpy(), self.targets.scales.cpu().numpy()
        rows = []
        for name, point in points.items():
            values = point.cpu().numpy()
            scores = {"mase": metrics.mase(target, values, self.mase_scales), "mae": metrics.mae(target, values)}
            if not config.point_is_median:
                scores["rmsse"] = metrics.mse(target / scales, values / scales) ** 0.5
            rows.append({"model": name} | {metric: float(score) for metric, score in scores.items()})
        return rows

    def _constrain_quantiles(self, point: Tensor, offsets: Tensor) -> Tensor:
        return constrain_forecast(
            point[..., None] + offsets, self.non_negative[..., None], self.zero_threshold[..., None]
        )

    def _iterate_batches(self, members: Collection[str]) -> Iterator[Batch]:
        windows = self.windows
        batch_size = compute_inference_batch_size(self.model, windows.series, members)
        for start in range(0, len(windows), batch_size):
            indices = np.arange(start, min(start + batch_size, len(windows)))
            yield cut_batch(self.model, windows, indices, windows.prediction_length)


def _compute_sample_size(windows: Windows, observed_mask: np.ndarray) -> SampleSize:
    """Count the distinct observed targets, and their distinct distances from the end of a series, in horizons."""
    series_indices, origins, channels = windows.locate(np.arange(len(windows)))
    series, horizon = windows.series, windows.prediction_length
    rows, steps = np.nonzero(observed_mask)
    series_indices, origins = (values.repeat(channels.shape[1])[rows] for values in (series_indices, origins))
    positions = origins + steps
    cells = (series.offsets[series_indices] + positions) * series.num_channels + channels.ravel()[rows]
    distances = series.lengths[series_indices] - positions
    return SampleSize(len(np.unique(cells)) / horizon, len(np.unique(distances)) / horizon)
