"""The Gaussian estimator against the textbook formulas, and the WinoTS heads against their definitions."""

import numpy as np
import pytest
import torch

from hf_ts import InputError, SeriesSet, WinoTSForAnomalyDetection
from hf_ts.estimators.gaussian_detector.detector import GaussianDetector, impute_conditional_mean
from hf_ts.estimators.peaks_over_threshold import FALSE_ALARM_RATES, compute_thresholds
from hf_ts.models.anomaly_detection import add_persistence_scores
from hf_ts.models.gaussian_detection import GaussianForAnomalyDetection

LENGTH = 22  # Not divisible by the 4 blocks.
AUTOCOVARIANCE = 0.9 ** np.arange(LENGTH) * np.cos(np.arange(LENGTH) / 2)
COVARIANCE = AUTOCOVARIANCE[np.abs(np.subtract.outer(*[np.arange(LENGTH)] * 2))]
BACKBONE = {"name": "mlp", "width": 8, "ffn_width": 8, "depth": 1}


def compute_conditional_moments(values, mask):
    """Return the mean and covariance of the steps in `mask`, given the others."""
    gain = COVARIANCE[mask][:, ~mask] @ np.linalg.inv(COVARIANCE[~mask][:, ~mask])
    return gain @ values[~mask], COVARIANCE[mask][:, mask] - gain @ COVARIANCE[~mask][:, mask]


def build_model(model_class=WinoTSForAnomalyDetection, **fields):
    torch.manual_seed(0)
    model = model_class(model_class.config_class(context_length=LENGTH, backbone=BACKBONE, **fields)).eval()
    torch.nn.init.normal_(model.decoder.weight, std=0.1)
    return model


def sample_windows(count):
    return np.random.default_rng(0).multivariate_normal(np.zeros(LENGTH), COVARIANCE, count)


def test_gaps_of_every_size_are_filled_with_the_conditional_mean():
    values = sample_windows(40)
    missing_mask = np.random.default_rng(1).random(values.shape) < np.linspace(0, 1, 40)[:, None]
    arguments = (torch.tensor(array)[None] for array in (values, ~missing_mask, np.linalg.inv(COVARIANCE)))
    for row, mask, imputed in zip(values, missing_mask, impute_conditional_mean(*arguments)[0].numpy(), strict=True):
        np.testing.assert_allclose(imputed[mask], compute_conditional_moments(row, mask)[0], atol=1e-9)
        np.testing.assert_array_equal(imputed[~mask], row[~mask])


def test_residuals_are_those_of_masking_each_block_and_each_value():
    gaussian, values = GaussianDetector(1, LENGTH, 4), sample_windows(1)[0]
    gaussian.set_autocovariance(torch.tensor(AUTOCOVARIANCE)[None])
    window = torch.tensor(values)[None, None]
    residuals = gaussian(window, window.isfinite())
    for block in range(4):
        mask = (gaussian.block_indices == block).numpy()
        mean, covariance = compute_conditional_moments(values, mask)
        np.testing.assert_allclose(residuals.block_errors[0, 0, mask], values[mask] - mean, atol=1e-9)
        np.testing.assert_allclose(gaussian.block_std[0, 0, mask] ** 2, covariance.diagonal())
    for step in range(LENGTH):
        mean, variance = compute_conditional_moments(values, np.arange(LENGTH) == step)
        assert residuals.point_energies[0, 0, step] == pytest.approx(((values[step] - mean) ** 2 / variance).item())


def test_reconstruction_of_a_block_does_not_depend_on_that_block():
    model = build_model(GaussianForAnomalyDetection, num_hidden_blocks=4)
    model.gaussian.set_autocovariance(torch.tensor(AUTOCOVARIANCE)[None])
    values, mask = torch.tensor(sample_windows(1))[..., None], model.gaussian.block_indices == 2
    before, after = (model(values + change * mask[:, None]).reconstruction for change in (0.0, 0.3))
    torch.testing.assert_close(after[:, mask], before[:, mask], atol=1e-5, rtol=0)
    assert not torch.allclose(after[:, ~mask], before[:, ~mask], atol=1e-2)


def test_paper_score_is_the_squared_reconstruction_error_averaged_over_channels():
    values = torch.tensor(sample_windows(6)).view(2, 3, -1).mT
    output = build_model(num_channels=3)(values)
    torch.testing.assert_close(output.scores, (values - output.reconstruction).square().mean(-1).float())
    torch.testing.assert_close(output.loss, output.scores.mean())


def test_paper_detector_scores_windows_that_do_not_overlap():
    model, windows = build_model(), sample_windows(5)
    scores = model.detect(SeriesSet.from_arrays([windows.ravel()])).scores
    expected = model(torch.tensor(windows)[..., None]).scores.detach()
    np.testing.assert_allclose(scores.reshape(5, -1), expected, rtol=1e-5)


def test_data_with_another_channel_count_is_refused():
    with pytest.raises(InputError, match=r"has 1 channels.*trained on 2"):
        build_model(num_channels=2)(torch.zeros(1, LENGTH, 1))


def test_persistence_stays_within_a_series_and_does_not_raise_the_neighbors_of_an_anomaly():
    scores = np.array([0, 0, 2, 2, 2, 0, 2, 2, 2, 2.0])
    result = add_persistence_scores(SeriesSet(scores[:, None], np.array([0, 8, 10])), scores, smoothing_length=2)
    np.testing.assert_allclose((result - scores) / 3, [0, 0, 1, 2, 1, 1, 1, 1, 1, 1])


@pytest.mark.parametrize("count", [300, 100_000])
def test_thresholds_extrapolate_to_rates_below_the_resolution_of_the_sample(count):
    true_rates = np.exp(-compute_thresholds(np.random.default_rng(0).exponential(size=count)))
    assert (true_rates < 2 * FALSE_ALARM_RATES).all()
    assert (true_rates > FALSE_ALARM_RATES**1.5 / 2).all()
