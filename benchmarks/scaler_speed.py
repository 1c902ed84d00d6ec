"""SCALER's inference on all of GPT-2, beside Algorithm 2 read literally and beside NeuralForecast's TimeLLM."""

import sys
from typing import Any

from timing import ROOT, SMOKE, Measurements, measure_median_seconds, measure_worker, print_table, run_script

LLM = "openai-community/gpt2"
CONTEXT, HORIZON = (48, 24) if SMOKE else (672, 96)
TOLERANCE = 1e-4


def _generate_windows(batch: int) -> Any:
    import torch

    return torch.randn(batch, CONTEXT, 1, generator=torch.Generator().manual_seed(0))


def _get_repeat_count(batch: int) -> int:
    return 1 if SMOKE else 5 if batch == 1 else 2


def time_scaler(batches: list[int]) -> Measurements:
    """Time the `paper` preset, whose random decoder makes the output depend on every layer of the LLM."""
    import torch

    sys.path.append(str(ROOT / "tests"))
    from scaler_oracle import LiteralScaler

    from hf_ts import ScalerConfig, ScalerForPrediction
    from hf_ts.tasks.forecasting.presets.scaler import get_paper_fields

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    fields = {"llm": LLM, "context_length": CONTEXT, "prediction_length": HORIZON}
    model = ScalerForPrediction(ScalerConfig(**fields | get_paper_fields(ScalerConfig(**fields)))).eval()
    bfloat16 = ScalerForPrediction(model.config, dtype=torch.bfloat16).eval()
    bfloat16.load_state_dict(model.state_dict())
    literal, measurements = LiteralScaler(model), {}
    for batch in batches:
        past, repeats = _generate_windows(batch), _get_repeat_count(batch)
        forecast = model(past).prediction_outputs  # These first calls are also the warm-ups.
        difference = (forecast - literal(past)).abs().max().item()
        measurements[str(batch)] = {
            "fast": measure_median_seconds(lambda past=past: model(past), repeats, warmups=0),
            "literal": measure_median_seconds(lambda past=past: literal(past), repeats, warmups=0),
            "difference": difference,
        }
        # Where bfloat16 is emulated, one batch takes minutes.
        if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():
            measurements[str(batch)] |= {
                "rounding": ((bfloat16(past).prediction_outputs - forecast).norm() / forecast.norm()).item(),
                "bfloat16": measure_median_seconds(lambda past=past: bfloat16(past), repeats, warmups=0),
            }
    return measurements


def time_timellm(batches: list[int]) -> Measurements:
    """Time TimeLLM's network with its defaults, without NeuralForecast's data loading."""
    import torch
    from neuralforecast.models import TimeLLM

    torch.set_grad_enabled(False)
    model = TimeLLM(h=HORIZON, input_size=CONTEXT, llm=LLM).eval()
    measurements = {}
    for batch in batches:
        inputs = {"insample_y": _generate_windows(batch)}
        measurements[str(batch)] = measure_median_seconds(lambda inputs=inputs: model(inputs), _get_repeat_count(batch))
    return measurements | {"layers": len(model.llm.h)}


def run_comparison() -> None:
    batches = [1, 2] if SMOKE else [1, 28]
    own_result, peer = (
        measure_worker(time_scaler, batches=batches),
        measure_worker(time_timellm, peer=True, batches=batches),
    )
    rows = []
    for batch in map(str, batches):
        fast, literal, difference = (own_result[batch][key] for key in ("fast", "literal", "difference"))
        if not difference <= TOLERANCE:
            raise SystemExit(f"The fast path differs from Algorithm 2 by {difference:.2g} at batch {batch}.")
        rows.append(
            {
                "batch": batch,
                "SCALER, s": fast,
                "Algorithm 2, s": literal,
                "times as fast": literal / fast,
                "largest difference": f"{difference:.1e}",
                "TimeLLM, s": peer[batch],
                "times as fast as TimeLLM": peer[batch] / fast,
            }
        )
        if "bfloat16" in own_result[batch]:
            rows[-1] |= {
                "the same in bfloat16": peer[batch] / own_result[batch]["bfloat16"],
                "its change to the forecast": f"{own_result[batch]['rounding']:.2%}",
            }
    print_table(f"SCALER on all {peer['layers']} layers of GPT-2, context {CONTEXT}, horizon {HORIZON}", rows)


if __name__ == "__main__":
    run_script(run_comparison)
