"""Ridge regression from a standardized window to its future, solved from Gram matrices."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_ts.data.windows import Batch, Windows
from hf_ts.layers.history import History
from hf_ts.layers.matmul import matmul
from hf_ts.layers.normalization import safe_divide, to_bounded_float32

# Fractions of the Gram matrix's mean eigenvalue, in descending order. The first nearly reproduces the prior.
_STRENGTHS = (1e4, 10.0, 1.0, 0.3, 0.1, 3e-2, 1e-2, 1e-3, 1e-5)
_NUM_FOLDS = 3
_MIN_HORIZONS_FOR_FOLDS = 8  # With fewer horizons of origins, the folds would share too many targets.
_MAX_FLOPS = 2e11
_MAX_WINDOWS = 150_000
_BATCH_VALUES = 1_000_000

type Preprocessor = Callable[[Batch], History]


class Regularization(NamedTuple):
    """An L2 penalty of relative `strength` on the distance from the `(context + 1, horizon)` weights `prior`."""

    strength: float
    prior: Tensor


class RidgeForecaster(nn.Module):
    """A linear map from a standardized window to its future.

    In the data's units this is a regression on the mean-centered window and its standard deviation.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, context_length: int, prediction_length: int, season_length: int = 1) -> None:
        super().__init__()
        self.context_length, self.prediction_length = context_length, prediction_length
        self.season_length = season_length
        self.register_buffer("weight", torch.zeros(prediction_length, context_length))
        self.register_buffer("bias", torch.zeros(prediction_length))

    def forward(self, standardized: Tensor) -> Tensor:
        """Map `(..., context)` to `(..., horizon)`, in standardized units."""
        with torch.autocast(standardized.device.type, enabled=False):
            return F.linear(standardized, self.weight, self.bias)

    @torch.no_grad()
    def fit(
        self,
        training: Windows,
        validation: Windows | None,
        preprocess: Preprocessor,
        regularization: Regularization | None = None,
    ) -> Regularization:
        """Solve for the weights and return the regularization that was used.

        Args:
            training, validation: Windows with a `loss_scale`. Only `training` determines the weights.
            preprocess: Converts a batch of these windows to the `History` that the forecaster sees.
            regularization: Defaults to the candidate with the lowest squared error on `validation`. One validation
                period can be atypical, so long series add the errors of 3-fold cross-validation over time.
        """
        context, horizon = self.context_length, self.prediction_length
        max_windows = max(4 * context, min(_MAX_WINDOWS, int(_MAX_FLOPS / (2 * context * (context + horizon)))))
        use_folds = (
            regularization is None
            and len(training) > 0
            and np.median(training.stop - training.first) >= _MIN_HORIZONS_FOR_FOLDS * horizon
        )
        folds = training.split_periods(_NUM_FOLDS if use_folds else 1)
        fold_moments = [self._compute_moments(fold, preprocess, max_windows // len(folds)) for fold in folds]
        moments = torch.stack(fold_moments).mean(0)

        if regularization is None:
            # Without validation data all errors are 0, which selects the first prior at the highest strength.
            candidates = [Regularization(strength, prior) for prior in self._build_priors() for strength in _STRENGTHS]
            splits = [(moments - fold / _NUM_FOLDS, fold) for fold in fold_moments if use_folds]
            if validation is not None:
                splits.append((moments, self._compute_moments(validation, preprocess, max_windows // 4)))
            errors = np.zeros(len(candidates))
            for training_moments, validation_moments in splits:
                gram, cross_moments = validation_moments.split([context + 1, horizon], dim=1)
                # The squared error, up to an additive constant.
                errors += [
                    float((weights * (gram @ weights - 2 * cross_moments)).sum())
                    for weights in _solve_ridge(training_moments, candidates)
                ]
            regularization = candidates[errors.argmin()]
        weights = next(_solve_ridge(moments, [regularization]))
        self.weight.copy_(weights[:-1].T)
        self.bias.copy_(weights[-1])
        return regularization

    def _build_priors(self) -> list[Tensor]:
        """Return the current weights if fitted, or else those of seasonal naive, naive and the window's mean."""
        weights = torch.cat([self.weight.T, self.bias[None]]).double()
        if weights.any():
            return [weights]
        context, steps = self.context_length, torch.arange(self.prediction_length, device=weights.device)
        lags = dict.fromkeys([min(self.season_length, context), 1])
        return [*(F.one_hot(context - lag + steps % lag, context + 1).T.double() for lag in lags), weights]

    def _compute_moments(self, windows: Windows, preprocess: Preprocessor, max_windows: int) -> Tensor:
        """Return the mean of `[X'X, X'Y]`, weighted so that errors are in units of each series' `loss_scale`."""
        context, horizon = self.context_length, self.prediction_length
        num_channels = 1 if windows.split_channels else windows.series.num_channels
        moments = self.weight.new_zeros(context + 1, context + 1 + horizon, dtype=torch.float64)
        windows = windows.subsample(max(1, max_windows // num_channels)).to(moments.device)
        for batch in windows.iterate_batches(max(1, _BATCH_VALUES // ((context + horizon) * num_channels))):
            history = preprocess(batch)
            inputs = history.window.standardized
            targets = to_bounded_float32(history.to_standard_units(batch["future_values"].transpose(1, 2)))
            observed_mask = ~targets.isnan()
            row_weights = to_bounded_float32(safe_divide(history.window.std, batch["loss_scale"][..., None]))
            if not observed_mask.all():
                # All steps share one Gram matrix, so missing targets are forward-filled and their rows down-weighted.
                steps = torch.arange(1, horizon + 1, device=targets.device)
                last_observed = steps.where(observed_mask, 0).cummax(-1).values
                targets = torch.cat([inputs[..., -1:], targets], -1).gather(-1, last_observed)
                row_weights = row_weights * observed_mask.float().mean(-1, keepdim=True) ** 2
            rows = torch.cat([inputs, torch.ones_like(row_weights), targets], -1).mul_(row_weights).flatten(0, 1)
            rows = to_bounded_float32(rows)
            moments += matmul(rows[:, : context + 1].T, rows)
        return moments / max(1, len(windows))


def _solve_ridge(moments: Tensor, candidates: list[Regularization]) -> Iterator[Tensor]:
    """Yield the `(context + 1, horizon)` solution for each candidate, from one eigendecomposition."""
    gram, cross_moments = moments[:, : len(moments)], moments[:, len(moments) :]
    eigenvalues, eigenvectors = torch.linalg.eigh(gram)
    mean_eigenvalue = eigenvalues.mean().clamp(min=1e-12)
    previous_prior = None
    for strength, prior in candidates:
        if prior is not previous_prior:
            projection, previous_prior = eigenvectors.T @ (cross_moments - gram @ prior), prior
        yield prior + eigenvectors @ (projection / (eigenvalues + strength * mean_eigenvalue)[:, None])
