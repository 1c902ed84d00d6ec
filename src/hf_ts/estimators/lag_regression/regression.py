"""A small multilayer perceptron that weights closed-form predictors and outputs quantiles."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_ts.data.windows import Windows
from hf_ts.estimators.lag_regression.features import MAX_LONG_CYCLES, LagRows, Seasons, build_lag_rows, count_columns
from hf_ts.layers.calendar_features import CALENDAR_FEATURES, compute_calendar_features
from hf_ts.layers.history import LongHistory, crop_or_pad
from hf_ts.layers.quantiles import DECILES, QuantileForecast

MAX_LAG_CONTEXT = 4096
_WIDTH = 96
# The residual, the median's offset from the mean, two terms of the interval's width and 8 gaps between deciles.
_HEAD_SIZES = (1, 1, 1, 1, 8)
_MAX_ROWS = 24_000
_MIN_STEPS_PER_WINDOW = 8
_MIN_ROWS = 64
_BATCH_SIZE = 384
_MAX_STEPS = 400
_EPOCHS = 40
_REFIT_FRACTION = 0.6
_LEARNING_RATE = 4e-3
_INPUT_DROPOUT = 0.2
_HIDDEN_DROPOUT = 0.2
_CHUNK_VALUES = 500_000

# Returns the given windows' history and their `(windows, 1, horizon)` targets.
type HistoryReader = Callable[[Windows, np.ndarray], tuple[LongHistory, Tensor]]


class _TrainingRows(NamedTuple):
    """Tensors of shape `(rows, columns)`."""

    features: Tensor
    predictors: Tensor
    adjustments: Tensor
    targets: Tensor
    minimum: Tensor
    weights: Tensor


def compute_lag_context(seasons: Seasons, horizon: int) -> int:
    """Return the number of steps of history that lag regression can use."""
    return min(MAX_LAG_CONTEXT, max(round(MAX_LONG_CYCLES * seasons.long) + 6 * seasons.unit, 4 * horizon, 64))


class LagRegression(nn.Module):
    """Forecasts each step as a convex combination of predictors, plus weighted adjustments and a small residual.

    The weights depend on the row's features. As the predictors are the window's own values, the forecast follows a
    level or a peak that training did not see, and the buffers hold no value of a training series.

    Args:
        context_length: Steps of history to read.
        covariate_count: The number of known covariates.
        calendar_features: Keys of `CALENDAR_FEATURES`.
        point_is_median: Whether the point forecast is the median; otherwise it is the mean.
    """

    is_fitted: Tensor
    feature_means: Tensor
    feature_scales: Tensor

    def __init__(
        self,
        context_length: int,
        prediction_length: int,
        seasons: Seasons,
        covariate_count: int = 0,
        calendar_features: Sequence[str] = (),
        point_is_median: bool = True,
    ) -> None:
        super().__init__()
        self.context_length = max(context_length, 6 * seasons.unit)
        self.prediction_length, self.seasons = prediction_length, seasons
        self.calendar_features, self.point_is_median = list(calendar_features), point_is_median
        feature_count, predictor_count, adjustment_count = count_columns(seasons, covariate_count)
        feature_count += sum(CALENDAR_FEATURES[name] for name in calendar_features)
        self.output_sizes = [predictor_count, adjustment_count, *_HEAD_SIZES]
        self.register_buffer("is_fitted", torch.tensor(False))
        self.register_buffer("feature_means", torch.zeros(feature_count))
        self.register_buffer("feature_scales", torch.ones(feature_count))
        sizes = [feature_count, _WIDTH, _WIDTH, sum(self.output_sizes)]
        for index in range(3):
            self.register_buffer(f"weight_{index}", torch.zeros(sizes[index + 1], sizes[index]))
            self.register_buffer(f"bias_{index}", torch.zeros(sizes[index + 1]))

    def forward(self, history: LongHistory) -> QuantileForecast:
        """Forecast every step. Without `history.future_times`, the calendar features take their training means."""
        batch_size, channel_count, _ = history.values.shape
        steps = torch.arange(self.prediction_length, device=history.values.device)
        with torch.autocast(steps.device.type, enabled=False):
            rows = self._build_rows(history, steps.expand(batch_size * channel_count, -1))
            features = self._standardize(rows.features)
            outputs = torch.cat(self._predict_rows(self._get_layers(), features, rows.predictors, rows.adjustments), -1)
        minimum = torch.zeros_like(rows.location).where(rows.minimum.isfinite(), -torch.inf)
        outputs = (rows.location + rows.scale * outputs).maximum(minimum).unflatten(0, (batch_size, channel_count))
        return QuantileForecast.from_deciles(outputs[..., 0], outputs[..., 1:])

    def fit(self, windows: Windows, read_history: HistoryReader, seed: int = 0, max_steps: int | None = None) -> None:
        """Train on a sample of (window, step) rows, from the current weights if fitted. Under 64 rows change nothing.

        Args:
            windows: Single-channel windows with a `loss_scale`.
            max_steps: A limit on the optimizer steps, which otherwise follow from the number of windows.
        """
        step_count = min(_MAX_STEPS, max(50, _EPOCHS * len(windows) // _BATCH_SIZE))
        step_count = round(step_count * (_REFIT_FRACTION if self.is_fitted else 1))
        step_count = step_count if max_steps is None else min(step_count, max_steps)
        rows = self._sample_rows(windows, read_history, min(_MAX_ROWS, step_count * _BATCH_SIZE), seed)
        if rows is None:
            return
        if not self.is_fitted:
            self.feature_means.copy_(rows.features.nanmean(0).nan_to_num())
            self.feature_scales.copy_((rows.features - self.feature_means).nan_to_num_().std(0).clamp(min=0.3))
            generator = torch.Generator().manual_seed(seed)
            for weight in self._get_layers()[0:4:2]:
                weight.copy_((2 * torch.rand(weight.shape, generator=generator) - 1) / weight.shape[1] ** 0.5)
        with torch.enable_grad():
            layers = self._train_layers(rows._replace(features=self._standardize(rows.features)), step_count, seed)
        for buffer, trained in zip(self._get_layers(), layers, strict=True):
            buffer.copy_(trained.detach())
        self.is_fitted.fill_(True)

    def _get_layers(self) -> list[Tensor]:
        return [self.get_buffer(f"{kind}_{index}") for index in range(3) for kind in ("weight", "bias")]

    def _standardize(self, features: Tensor) -> Tensor:
        return (features - self.feature_means).div_(self.feature_scales).nan_to_num_()

    def _build_rows(self, history: LongHistory, steps: Tensor) -> LagRows:
        """Return the rows of `(batch * channels, steps)` indices. Calendar features are NaN without timestamps."""
        channel_count, covariates = history.values.shape[1], history.covariates
        if covariates is not None:
            covariates = crop_or_pad(covariates, self.context_length + self.prediction_length)
            covariates = covariates.repeat_interleave(channel_count, 0)
        values = crop_or_pad(history.values, self.context_length).flatten(0, 1)
        rows = build_lag_rows(values, steps, self.prediction_length, self.seasons, covariates)
        if not self.calendar_features:
            return rows
        if history.future_times is None:
            features = F.pad(rows.features, (0, len(self.feature_means) - rows.features.shape[-1]), value=torch.nan)
            return rows._replace(features=features)
        times = history.future_times.repeat_interleave(channel_count, 0).gather(1, steps)
        calendar = compute_calendar_features(times, self.calendar_features)
        return rows._replace(features=torch.cat([rows.features, calendar], -1))

    def _predict_rows(
        self,
        layers: list[Tensor],
        features: Tensor,
        predictors: Tensor,
        adjustments: Tensor,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the `(..., 1)` point forecast and the `(..., 9)` deciles. `mask` is the hidden dropout mask."""
        hidden = F.silu(F.linear(features, *layers[:2]))
        hidden = hidden if mask is None else hidden * mask
        outputs = F.linear(hidden + F.silu(F.linear(hidden, *layers[2:4])), *layers[4:])
        logits, gates, residual, median_offset, log_width, relative_width, gaps = outputs.split(self.output_sizes, -1)
        is_missing = ~predictors.isfinite()
        weights = (2 * logits - 1e4 * is_missing).softmax(-1)
        point = (weights * predictors.masked_fill(is_missing, 0.0)).sum(-1, keepdim=True) + 0.2 * residual
        point = point + (1.2 * (2 * gates - 2).sigmoid() * adjustments).sum(-1, keepdim=True)
        # The second term widens the interval around a peak.
        width = 0.2 * log_width.clamp(-6, 4).exp() + 0.3 * (relative_width - 3).sigmoid() * point.detach().abs()
        median = point if self.point_is_median else point.detach() + median_offset
        lower, upper = (width * F.softplus(gaps + 0.5)).unflatten(-1, (2, 4)).cumsum(-1).unbind(-2)
        return point, torch.cat([median - lower.flip(-1), median, median + upper], -1)

    @torch.no_grad()
    def _sample_rows(
        self, windows: Windows, read_history: HistoryReader, count: int, seed: int
    ) -> _TrainingRows | None:
        """Return about `count` rows: random windows, each with one step from each equal part of the horizon."""
        horizon, device = self.prediction_length, self.feature_means.device
        windows = windows.subsample(count // min(horizon, _MIN_STEPS_PER_WINDOW)).to(device)
        if not len(windows):
            return None
        step_count, generator = min(horizon, count // len(windows)), np.random.default_rng(seed)
        covariate_count = 0 if windows.series.covariates is None else windows.series.covariates.shape[1]
        chunk_size = max(1, _CHUNK_VALUES // ((self.context_length + horizon) * (1 + covariate_count)))
        chunks = []
        for indices in np.array_split(np.arange(len(windows)), -(-len(windows) // chunk_size)):
            history, targets = read_history(windows, indices)
            fractions = (np.arange(step_count) + generator.random((len(indices), step_count))) / step_count
            steps = torch.as_tensor(fractions * horizon, device=device).long().clamp(max=horizon - 1)
            rows = self._build_rows(history, steps)
            targets = ((targets[:, 0].gather(1, steps)[..., None] - rows.location) / rows.scale).float()
            series_indices, _, channels = windows.locate(indices)
            assert windows.loss_scale is not None
            loss_scales = torch.as_tensor(windows.loss_scale[series_indices, channels[:, 0]], device=device)
            weights = (rows.scale / loss_scales[:, None, None]).float()
            tensors = rows.features, rows.predictors, rows.adjustments, targets, rows.minimum, weights
            chunks.append([tensor.expand(*steps.shape, -1)[targets[..., 0].isfinite()] for tensor in tensors])
        sample = _TrainingRows(*map(torch.cat, zip(*chunks, strict=True)))
        if len(sample.targets) < _MIN_ROWS:
            return None
        weights = sample.weights.clamp(max=5 * sample.weights.median())
        return sample._replace(weights=weights / weights.mean())

    def _train_layers(self, rows: _TrainingRows, step_count: int, seed: int) -> list[Tensor]:
        """Minimize the pinball loss of the deciles, and the squared error of the mean if it is the point forecast."""
        device, generator = rows.features.device, torch.Generator().manual_seed(seed)
        layers = [buffer.clone().requires_grad_() for buffer in self._get_layers()]
        groups: list[dict[str, Any]] = [{"params": layers[0::2], "weight_decay": 0.1}, {"params": layers[1:4:2]}]
        groups.append({"params": layers[5:], "lr": 5 * _LEARNING_RATE})
        optimizer = torch.optim.AdamW(groups, _LEARNING_RATE, (0.9, 0.98), weight_decay=0.0, fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min(20 * (step + 1) / step_count, 1 - step / step_count)
        )
        # Drawing a dropout mask costs as much as a layer, so each step takes a slice of one pool.
        pool_size = min(4096, 16 * step_count)
        input_masks, hidden_masks = (
            ((torch.rand(pool_size + _BATCH_SIZE, width, generator=generator) >= rate) / (1 - rate)).to(device)
            for width, rate in ((rows.features.shape[1], _INPUT_DROPOUT), (_WIDTH, _HIDDEN_DROPOUT))
        )
        levels = torch.tensor(DECILES, device=device)
        for step in range(step_count):
            indices = torch.randint(len(rows.targets), (_BATCH_SIZE,), generator=generator).to(device)
            batch = _TrainingRows(*(tensor.index_select(0, indices) for tensor in rows))
            pool = slice(start := 997 * step % pool_size, start + _BATCH_SIZE)
            point, deciles = self._predict_rows(
                layers, batch.features * input_masks[pool], batch.predictors, batch.adjustments, hidden_masks[pool]
            )
            # The forecast is clipped at `minimum`, so a decile below it is exact for a target that equals it.
            is_exact = (batch.targets <= batch.minimum + 1e-5) & (deciles <= batch.minimum)
            losses = (deciles * ((deciles > batch.targets).float() - levels) * ~is_exact).sum(1, keepdim=True)
            if not self.point_is_median:
                losses = losses + batch.weights * F.huber_loss(point, batch.targets, reduction="none", delta=30.0)
            optimizer.zero_grad()
            (losses * batch.weights).mean().backward()
            nn.utils.clip_grad_norm_(layers, 1.0, foreach=True)
            optimizer.step()
            schedule.step()
        return layers
