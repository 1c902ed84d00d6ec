"""The machine's float32 matrix-multiply rate in each environment, and the fraction of it that each hot path reaches."""

from typing import Any
from unittest.mock import patch

from timing import SMOKE, Measurements, measure_median_seconds, measure_worker, print_table, run_script


def time_matmul(size: int) -> Measurements:
    import torch

    matrix = torch.randn(size, size)
    rate = 2e-9 * size**3 / measure_median_seconds(lambda: matrix @ matrix)
    return {"torch": torch.__version__, "threads": torch.get_num_threads(), "GFLOP/s": rate}


def _build_hot_paths() -> dict[str, Any]:
    import torch

    import hf_ts
    from hf_ts.models.winots.configuration_winots import PAPER_BACKBONE, PAPER_HEAD
    from hf_ts.tasks.forecasting.presets.scaler import get_paper_fields

    size_divisor, lengths = 4 if SMOKE else 1, {"context_length": 672, "prediction_length": 96}
    default = hf_ts.AdaptiveScaleForPrediction(hf_ts.AdaptiveScaleConfig(**lengths))
    winots = hf_ts.WinoTSForPreTraining(hf_ts.WinoTSConfig(backbone=dict(PAPER_BACKBONE), **PAPER_HEAD))
    scaler = hf_ts.ScalerForPrediction(hf_ts.ScalerConfig(**lengths | get_paper_fields(hf_ts.ScalerConfig(**lengths))))
    past, future, windows = torch.randn(256, 672, 1), torch.randn(256, 96, 1), torch.randn(4 // size_divisor, 336, 7)
    return {
        "Default forecaster, gradient of 256 windows": lambda: default(past, future_values=future).loss.backward(),
        "WinoTS, gradient of the paper's model": lambda: winots(windows).loss.backward(),
        "SCALER on GPT-2, forecast of 28 windows": torch.no_grad()(
            lambda: scaler.eval()(past[: 28 // size_divisor**2])
        ),
    }


def time_hot_paths(size: int) -> Measurements:
    """Measure each path's matrix-product FLOPs per second, and those of one large product just before it."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from hf_ts.layers import matmul

    matrix, rows = torch.randn(size, size), []
    for name, function in _build_hot_paths().items():
        function()
        # The counter does not support oneDNN's operator.
        with patch.object(matmul, "_HAS_ONEDNN", False), FlopCounterMode(display=False) as counter:
            function()
        peak_rate = 2e-9 * size**3 / measure_median_seconds(lambda: matmul.matmul(matrix, matrix))
        rate = 1e-9 * counter.get_total_flops() / measure_median_seconds(function, warmups=2)
        rows.append(
            {"path": name, "GFLOP/s": rate, "one large product": peak_rate, "fraction": f"{rate / peak_rate:.0%}"}
        )
    return {"rows": rows}


def run_comparison() -> None:
    rows = []
    for name, peer in {"hf_ts": False, "peers": True}.items():
        measurements = measure_worker(time_matmul, peer=peer, size=128 if SMOKE else 2048)
        rows.append({"environment": name} | {key: measurements[key] for key in ("torch", "threads", "GFLOP/s")})
    print_table("Matrix multiplication in float32, by `@`", rows)
    print_table(
        "Hot paths, beside the fastest product", measure_worker(time_hot_paths, size=128 if SMOKE else 2048)["rows"]
    )


if __name__ == "__main__":
    run_script(run_comparison)
