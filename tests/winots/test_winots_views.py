import numpy as np
import pytest
import pywt
import torch

from hf_ts import InputError, WinoTSConfig
from hf_ts.models.winots import synthetic
from hf_ts.models.winots.configuration_winots import WAVELET_POOL
from hf_ts.models.winots.synthetic import synthetic_corpus
from hf_ts.models.winots.views import make_views
from hf_ts.models.winots.wavelets import MAX_DENSE_LENGTH, DenseTransform, get_detail_transform

CPU = torch.device("cpu")
# Odd and even, too short for one level, too short for three, and on both sides of the switch from matrices.
LENGTHS = [7, 29, 100, 121, 336, MAX_DENSE_LENGTH + 1]
pytestmark = pytest.mark.filterwarnings("ignore:Level value")


def make_windows(batch, length, channels=2):
    torch.manual_seed(length)
    return torch.randn(batch, length, channels)


def make_view_values(values, **fields):
    return [view.values for view in make_views(WinoTSConfig(**fields), values, ~values.isnan())]


def edit_with_pywt(values, wavelet, edit, depth=3):
    """`edit` maps the detail bands of all the series, coarsest first, to new ones."""
    series = values.mT.double().numpy()
    level = max(1, min(depth, pywt.dwt_max_level(series.shape[-1], wavelet)))
    coarse, *bands = pywt.wavedec(series, wavelet, "symmetric", level)
    return pywt.waverec([coarse, *edit(bands)], wavelet, "symmetric")[..., : series.shape[-1]].swapaxes(1, 2)


def soft_threshold(bands, ratio=0.6):
    return [pywt.threshold(band, ratio * np.abs(band).max(-1, keepdims=True), "soft") for band in bands]


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("wavelet", WAVELET_POOL)
def test_easy_hard_and_zero_out_views_equal_pywt(wavelet, length, monkeypatch):
    values = make_windows(3, length)
    samples, normal = [], torch.Tensor.normal_
    monkeypatch.setattr(torch.Tensor, "normal_", lambda tensor: (samples.append(normal(tensor).clone()), tensor)[1])
    easy, hard = make_view_values(values, wavelets=[wavelet], noise_range=[0.3, 0.3])
    _, zeroed = make_view_values(values, wavelets=[wavelet], augmentation="zero_out")

    def add_noise(bands):
        noise = samples[0].view(3, 2, -1).split([band.shape[-1] for band in bands[::-1]], dim=-1)[::-1]
        return [band + 0.3 * part.numpy() for band, part in zip(bands, noise, strict=True)]

    for view, edit in [(easy, soft_threshold), (hard, add_noise), (zeroed, lambda bands: [*bands[:-1], 0 * bands[-1]])]:
        np.testing.assert_allclose(view, edit_with_pywt(values, wavelet, edit), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("depth", "ratio"), [(1, 0.2), (2, 1.0), (4, 0.8), (9, 0.6)])
def test_easy_view_equals_pywt_at_any_depth_and_shrinkage(depth, ratio):
    values = make_windows(64, 336, channels=3)
    easy, _ = make_view_values(values, wavelets=["db4"], wavelet_depth=depth, shrinkage_ratio=ratio)
    np.testing.assert_allclose(
        easy, edit_with_pywt(values, "db4", lambda b: soft_threshold(b, ratio), depth), rtol=0, atol=1e-5
    )


@pytest.mark.parametrize("kind", ["swt", "modwt"])
@pytest.mark.parametrize("wavelet", WAVELET_POOL)
def test_undecimated_transforms_equal_pywt(kind, wavelet):
    values, norm = make_windows(1, 128, channels=1), kind == "modwt"
    coarse, *bands = pywt.swt(values.flatten().double().numpy(), wavelet, 3, trim_approx=True, norm=norm)
    easy, _ = make_view_values(values, wavelets=[wavelet], wavelet_transform=kind)
    np.testing.assert_allclose(
        easy.flatten(), pywt.iswt([coarse, *soft_threshold(bands)], wavelet, norm=norm), atol=1e-5
    )
    # The easy view is blind to a band's gain, which is what tells the two apart and what the noise is added to.
    details = get_detail_transform(kind, wavelet, 128, 3, CPU).analyze(values[..., 0]).view(3, -1)
    np.testing.assert_allclose(details.sort().values, np.sort(bands[::-1]), atol=1e-5)


def test_undecimated_view_of_an_odd_length_follows_a_shift():
    values = make_windows(2, 123)
    shifted, plain = (
        make_view_values(x, wavelets=["db4"], wavelet_transform="swt")[0] for x in (values.roll(5, 1), values)
    )
    torch.testing.assert_close(shifted, plain.roll(5, 1), atol=1e-5, rtol=0)


def test_long_windows_use_no_matrices():
    assert not isinstance(get_detail_transform("dwt", "db4", 8192, 3, CPU), DenseTransform)


@pytest.mark.parametrize(
    ("sampling", "basis_count", "agreement_rate"), [("fixed", 1, 1), ("shared", 6, 1), ("independent", 6, 1 / 6)]
)
def test_basis_sampling_rules(sampling, basis_count, agreement_rate):
    values = make_windows(240, 128)
    candidates = np.stack([edit_with_pywt(values, wavelet, soft_threshold) for wavelet in WAVELET_POOL])
    bases = []
    for view in make_view_values(values, basis_sampling=sampling, num_easy_views=2, num_hard_views=0):
        errors = np.abs(candidates - view.numpy()).max((2, 3))
        assert errors.min(0).max() < 1e-5  # One basis explains all the channels of a window.
        bases.append(errors.argmin(0))
    assert len(set(bases[0])) == basis_count
    assert np.mean(bases[0] == bases[1]) == pytest.approx(agreement_rate, abs=0.08)


def test_each_channel_draws_its_own_noise_scale_from_the_range():
    torch.manual_seed(0)
    _, hard = make_view_values(torch.zeros(1, 4096, 100))
    scales = hard[0].std(0) / (7 / 8) ** 0.5  # Three levels of detail hold seven eighths of the coefficients.
    assert 0.18 < scales.min() < 0.23 and 0.47 < scales.max() < 0.53


def test_a_gap_adds_no_detail_to_a_flat_window():
    values = torch.full((1, 128, 1), 5.0)
    values[:, 40:60] = torch.nan
    torch.testing.assert_close(make_view_values(values)[0], torch.full_like(values, 5.0))


def test_jitter_adds_slight_noise_to_every_view():
    values = make_windows(8, 500)
    assert [(view - values).std().item() for view in make_view_values(values, augmentation="jitter")] == pytest.approx(
        [0.1, 0.1], rel=0.05
    )


@pytest.mark.parametrize("augmentation", ["gaussian_crop", "jitter_crop"])
def test_crops_stretch_a_part_of_the_window_and_take_its_mask_along(augmentation):
    ramp = 100 * torch.arange(200.0).expand(50, 1, -1).mT
    easy, hard = make_views(WinoTSConfig(augmentation=augmentation), ramp, ramp >= 0)
    for view, (min_fraction, max_fraction) in [(easy, (0.8, 1.0)), (hard, (0.4, 0.8))]:
        slopes = view.values.diff(dim=1) / 100
        assert min_fraction - 0.05 < slopes.min() and slopes.max() < max_fraction + 0.05
    _, hard = make_views(WinoTSConfig(augmentation=augmentation), ramp, ramp < 10_000)
    assert hard.values[hard.observed_mask].max() < 10_000
    assert hard.values[~hard.observed_mask].max() < 10_000 and not hard.observed_mask.all()


@pytest.mark.parametrize(
    "fields",
    [
        {"wavelets": ["bior2.2"]},
        {"wavelets": []},
        {"noise_range": [0.5, 0.2]},
        {"num_hard_views": 0},
        {"objective": "dino"},
        {"wavelet_depth": 0},
        {"backbone": {"width": 30}},
    ],
)
def test_a_bad_field_is_refused_by_name(fields):
    with pytest.raises(InputError, match=next(iter(fields))):
        WinoTSConfig(**fields)


def test_synthetic_corpus_follows_its_seed():
    first, again, other = (synthetic_corpus(50, 64, seed).values for seed in (1, 1, 2))
    assert np.isfinite(first).all() and np.array_equal(first, again) and not np.allclose(first, other)


def test_synthetic_series_have_the_covariance_of_their_composed_kernels(monkeypatch):
    def sample_periodic_then_linear(rng, count, lags):
        is_linear = next(order)
        return np.tile(np.cos(2 * np.pi * lags / 7) ** (not is_linear), (count, 1)), np.full((count, 1), is_linear)

    order = iter([False, True])
    monkeypatch.setattr(synthetic, "MAX_KERNELS", 2)
    monkeypatch.setattr(synthetic, "sample_kernels", sample_periodic_then_linear)
    values = synthetic_corpus(20_000, 16).values.reshape(-1, 16)
    lag, line = np.abs(np.arange(16) - np.arange(16)[:, None]), np.outer(*[np.linspace(-1, 1, 16)] * 2)
    season = np.cos(2 * np.pi * lag / 7)
    expected = (season / 2 + (season + line) / 4 + season * line / 4) * (1 - lag / 32)
    np.testing.assert_allclose(values.T @ values / len(values), expected, atol=0.05)
