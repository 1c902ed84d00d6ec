"""WinoTS's views and pre-training step, beside reference implementations.

The reference step makes views in a loop over PyWavelets, passes both to the student, and uses NeuralForecast's
TimeMixer blocks and torch's attention. Both steps have the paper's sizes, in float32, and the same fused optimizer.
"""

from statistics import median
from typing import Any

from timing import SMOKE, Measurements, measure_median_seconds, measure_worker, print_table, run_script

CONTEXT, CHANNELS = 336, 7
POOL = ["sym4", "sym6", "sym8", "db4", "db6", "coif2"]
# The two implementations alternate, so that changes in machine load affect both.
ROUNDS = 1 if SMOKE else 3


def make_reference_views(windows: Any) -> tuple[Any, Any]:
    """Return an easy and a hard view of a `(batch, context, channels)` array, one series at a time."""
    import numpy as np
    import pywt

    rng = np.random.default_rng()
    easy, hard = np.empty_like(windows), np.empty_like(windows)
    for index, window in enumerate(windows):
        easy_basis, hard_basis = (pywt.Wavelet(name) for name in rng.choice(POOL, 2))
        for channel, series in enumerate(window.T):
            coarse, *bands = pywt.wavedec(series, easy_basis, level=3)
            bands = [pywt.threshold(band, 0.6 * np.abs(band).max(), "soft") for band in bands]
            easy[index, :, channel] = pywt.waverec([coarse, *bands], easy_basis)
            coarse, *bands = pywt.wavedec(series, hard_basis, level=3)
            scale = rng.uniform(0.2, 0.5)
            bands = [band + rng.normal(0, scale, len(band)) for band in bands]
            hard[index, :, channel] = pywt.waverec([coarse, *bands], hard_basis)
    return easy, hard


def time_views(batch: int) -> Measurements:
    import torch

    from hf_ts import WinoTSConfig
    from hf_ts.models.winots.views import make_views

    config, windows = WinoTSConfig(), torch.randn(batch, CHANNELS, CONTEXT).mT  # Laid out as `Windows` produces them.
    observed = torch.ones_like(windows, dtype=torch.bool)
    rounds = [
        (
            measure_median_seconds(lambda: make_reference_views(windows.numpy()), repeats=3),
            measure_median_seconds(lambda: make_views(config, windows, observed), repeats=25),
        )
        for _ in range(3 * ROUNDS)
    ]
    return dict(zip(("reference", "own_result"), map(median, zip(*rounds, strict=True)), strict=True))


def time_hf_ts_step(batch: int, depth: int) -> Measurements:
    import torch

    from hf_ts import WinoTSConfig, WinoTSForPreTraining
    from hf_ts.models.winots.configuration_winots import PAPER_BACKBONE, PAPER_HEAD

    model = WinoTSForPreTraining(WinoTSConfig(backbone=PAPER_BACKBONE | {"depth": depth}, **PAPER_HEAD))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)
    windows = torch.randn(batch, CONTEXT, CHANNELS)

    def run_step() -> None:
        model(windows).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 3.0)
        optimizer.step()  # The model's optimizer hook updates the teacher.
        optimizer.zero_grad()

    return {"seconds": measure_median_seconds(run_step, repeats=3, warmups=2)}


def build_reference_network(depth: int) -> Any:
    import torch
    from neuralforecast.models import TimeMixer
    from torch import nn
    from torch.nn import functional as F

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            sizes = {"d_model": 128, "d_ff": 256, "e_layers": depth, "down_sampling_layers": 3}
            stock = TimeMixer(96, CONTEXT, CHANNELS, channel_independence=1, **sizes)
            self.norms, self.embedding, self.blocks = stock.normalize_layers, stock.enc_embedding, stock.pdm_blocks
            self.query = nn.Parameter(torch.randn(1, 1, 128))
            self.pooling = nn.MultiheadAttention(128, 4, batch_first=True)
            self.head = nn.Sequential(
                nn.Linear(128, 2048), nn.GELU(), nn.Linear(2048, 2048), nn.GELU(), nn.Linear(2048, 256)
            )
            self.prototypes = nn.Parameter(torch.randn(1024, 256))

        def forward(self, windows: torch.Tensor) -> torch.Tensor:
            scales = [norm(F.avg_pool1d(windows.mT, 2**level).mT, "norm") for level, norm in enumerate(self.norms)]
            scales = [self.embedding(scale.mT.flatten(0, 1)[..., None], None) for scale in scales]
            for block in self.blocks:
                scales = block(scales)
            tokens = scales[0]
            pooled, _ = self.pooling(self.query.expand(len(tokens), 1, -1), tokens, tokens, need_weights=False)
            return F.linear(F.normalize(self.head(pooled[:, 0])), F.normalize(self.prototypes))

    return Network()


def time_reference_step(batch: int, depth: int) -> Measurements:
    import torch

    student, teacher = build_reference_network(depth), build_reference_network(depth).requires_grad_(False).eval()
    optimizer = torch.optim.AdamW(student.parameters(), fused=True)
    windows, center = torch.randn(batch, CONTEXT, CHANNELS), torch.zeros(1024)

    def run_step() -> None:
        easy, hard = map(torch.from_numpy, make_reference_views(windows.numpy()))
        logits = teacher(easy)
        _, student_logits = student(torch.cat([easy, hard])).chunk(2)
        loss = -(((logits - center) / 0.04).softmax(-1) * (student_logits / 0.1).log_softmax(-1)).sum(-1).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 3.0)
        optimizer.step()
        optimizer.zero_grad()
        center.lerp_(logits.mean(0), 0.1)
        for teacher_weight, trained in zip(teacher.parameters(), student.parameters(), strict=True):
            teacher_weight.lerp_(trained.detach(), 1 - 0.9996)

    return {"seconds": measure_median_seconds(run_step, repeats=3, warmups=2)}


def run_comparison() -> None:
    view_batch, step_batch, depth = (8, 1, 1) if SMOKE else (128, 4, 4)
    views = measure_worker(time_views, batch=view_batch)
    sizes = {"batch": step_batch, "depth": depth}
    rounds = [
        (measure_worker(time_reference_step, peer=True, **sizes), measure_worker(time_hf_ts_step, **sizes))
        for _ in range(ROUNDS)
    ]
    reference, own_result = (
        {key: median(run[key] for run in runs) for key in runs[0]} for runs in zip(*rounds, strict=True)
    )
    measurements = {
        f"Views of {view_batch} windows (ms)": (1e3 * views["reference"], 1e3 * views["own_result"]),
        f"Pre-training step on {step_batch} windows (ms)": (1e3 * reference["seconds"], 1e3 * own_result["seconds"]),
        "Peak memory of that process (MB)": (reference["peak_mb"], own_result["peak_mb"]),
    }
    rows = [{"work": work, "reference": a, "hf_ts": b, "ratio": a / b} for work, (a, b) in measurements.items()]
    print_table(f"WinoTS, on windows of {CONTEXT} steps and {CHANNELS} channels", rows)


if __name__ == "__main__":
    run_script(run_comparison)
