"""The behavior of the packaged checkpoint on series whose expected continuation is known."""

from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModel

from hf_ts import CurveTransformerConfig, InputError, get_checkpoint_path
from hf_ts.checkpoints import resolve_checkpoint

STEPS = np.arange(260)


@pytest.fixture(scope="module")
def model():
    return AutoModel.from_pretrained(get_checkpoint_path("base")).requires_grad_(False)


@pytest.fixture
def generator():
    return np.random.default_rng(1)


def predict(model, histories, horizon, season_lengths=(), **covariates):
    """Return `(series, horizon, 9)` quantiles and `(series, horizon)` means."""
    output = model(torch.tensor(np.atleast_2d(histories))[..., None], horizon, season_lengths, **covariates)
    return output.quantile_outputs[:, :, 0].numpy(), output.mean_outputs[..., 0].numpy()


def compute_coverage(quantiles, actual):
    return ((quantiles[..., 0] <= actual) & (actual <= quantiles[..., -1])).mean()


def test_checkpoint_is_small_and_has_the_default_architecture(model):
    assert sum(path.stat().st_size for path in Path(get_checkpoint_path("base")).iterdir()) < 10_000_000
    assert model.config.backbone.to_diff_dict() == CurveTransformerConfig().backbone.to_diff_dict()


def test_existing_directory_takes_precedence_over_the_packaged_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert resolve_checkpoint("base") == get_checkpoint_path("base")
    (tmp_path / "base").mkdir()
    assert resolve_checkpoint("base") == "base"
    with pytest.raises(InputError, match="'base'"):
        get_checkpoint_path("large")


# A peak that occurred once may be an outlier, so the 0.9 quantile must reach it, and the median need not.
@pytest.mark.parametrize(("cycle_count", "level_index"), [(1, 8), (2, 4), (4, 4)])
def test_yearly_peak_is_kept(model, generator, cycle_count, level_index):
    histories = generator.normal(100, 5, (8, 52 * cycle_count + 30))
    histories[:, 40::52] += 500
    quantiles = predict(model, histories, 20, (52,))[0]
    assert (quantiles[..., 4].argmax(1) == 10).all()
    assert np.median(quantiles[:, 10, level_index]) > 500


def test_weekly_and_yearly_cycles_are_followed_for_a_year_with_missing_values(model, generator):
    days = np.arange(4 * 365)
    values = 100 + 10 * np.sin(2 * np.pi * days / 7) + 30 * np.sin(2 * np.pi * days / 365.25)
    values = values + generator.normal(0, 3, (4, len(days)))
    histories = np.where(generator.random((4, 3 * 365)) < 0.05, np.nan, values[:, :-365])
    medians = predict(model, histories, 365, (7, 365))[0][..., 4]
    assert np.abs(medians - values[:, -365:]).mean() < np.abs(values[:, -729:-364] - values[:, -365:]).mean()


@pytest.mark.parametrize(("level", "tolerance"), [(200, 10), (0, 1)])
def test_new_level_is_followed_after_28_days(model, generator, level, tolerance):
    histories = generator.normal(100, 5, (8, 400))
    histories[:, -28:] *= level / 100
    assert predict(model, histories, 28, (7, 365))[0][..., 4].mean() == pytest.approx(level, abs=tolerance)


def test_mean_of_intermittent_demand_is_unbiased(model, generator):
    quantiles, means = predict(model, generator.poisson(0.2, (200, 60)).astype(float), 12, (12,))
    assert means.mean() == pytest.approx(0.2, rel=0.1)
    assert np.median(quantiles[..., 4]) < 0.02


def test_interval_covers_exponential_growth(model, generator):
    values = 100 * 1.03 ** np.arange(72) * generator.normal(1, 0.05, (100, 72))
    assert 0.7 <= compute_coverage(predict(model, values[:, :60], 12, (12,))[0], values[:, 60:]) <= 0.9


def test_closed_days_and_promotions_follow_the_covariates(model, generator):
    is_open, promotion = generator.random(228) > 0.1, generator.random(228) < 0.15
    expected = is_open * (100 + 50 * promotion)
    covariates = torch.tensor(np.stack([is_open, promotion], axis=1))[None]
    history = expected[:200] * generator.normal(1, 0.03, 200)
    arguments = {"past_covariates": covariates[:, :200], "future_covariates": covariates[:, 200:]}
    np.testing.assert_allclose(
        predict(model, history, 28, (7, 365), **arguments)[0][0, :, 4], expected[200:], rtol=0.05
    )


@pytest.mark.parametrize(
    ("values", "season_lengths"),
    [
        (np.full(260, 5.0), ()),
        (10 + 0.5 * STEPS, ()),
        (5 + np.sin(2 * np.pi * STEPS / 12) + 0.02 * STEPS, (12,)),
        (5 + 3.0 * (STEPS % 17 == 3), (7, 365)),
    ],
    ids=["constant", "ramp", "cycle_and_ramp", "period_not_given"],
)
def test_noise_free_series_is_continued(model, values, season_lengths):
    medians = predict(model, values[:200], 60, season_lengths)[0][0, :, 4]
    np.testing.assert_allclose(medians, values[200:], atol=0.01 * values.std() + 1e-4, rtol=0)
