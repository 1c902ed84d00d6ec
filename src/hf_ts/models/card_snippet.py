"""The code example in a model card: it loads the checkpoint and predicts on random data of the required schema."""

from collections.abc import Mapping
from typing import Any

from pandas.tseries.frequencies import to_offset

_TASK_CLASSES = ("Forecaster", "AnomalyDetector", "Classifier", "Embedder")
_MAX_LITERAL_COLUMNS = 30
# Within pandas' range of timestamps even at a yearly frequency.
_MAX_ROWS = 200
_SCORED_ROWS = 20


def build_snippet(model: Any, source: str, adapter_base: str | None = None) -> str:
    """Return Python code in which users' text appears only inside string literals.

    Args:
        model: The model that was saved or, for an adapter, its base model.
        source: The repository id or directory that the code opens.
        adapter_base: If `source` holds a PEFT adapter, the repository id or directory of its base model.
    """
    config = model.config
    task = (config.training_summary or {}).get("task")
    if task in _TASK_CLASSES and config.trained_on and adapter_base is None:
        return _build_task_snippet(task, config, source)
    return _build_model_snippet(model, source, adapter_base)


def _build_task_snippet(task: str, config: Any, source: str) -> str:
    schema = config.trained_on
    targets = schema["target_names"] or ["target"]
    covariates = schema["covariates"] if task == "Forecaster" else []
    known_names = [covariate["name"] for covariate in covariates if covariate["role"] == "known"]
    is_detector = task == "AnomalyDetector"
    row_count = _MAX_ROWS if is_detector else min(2 * config.context_length, _MAX_ROWS)
    # A fine-tuned `base` takes any horizon, and defaults to that of its run.
    horizon = (
        (getattr(config, "prediction_length", 0) or config.training_summary["run"]["horizon"]) if known_names else 0
    )
    length = row_count + horizon
    time_columns = schema.get("timestamp_columns") or []
    keys = dict.fromkeys(schema.get("id_columns") or (["id"] if task == "Classifier" else []), "'example'")
    times = f"range({length})"
    if _is_pandas_frequency(schema["freq"]):
        times = f"pd.date_range('2024-01-01', periods={length}, freq={schema['freq']!r})"
    keys[time_columns[0] if len(time_columns) == 1 else "timestamp"] = times
    target_names = repr(targets)
    if len(targets) > _MAX_LITERAL_COLUMNS:
        target_names = "model.model.config.trained_on['target_names']"
    columns = {covariate["name"]: _build_covariate_value(covariate) for covariate in covariates}
    lines = [
        "import numpy as np",
        "import pandas as pd",
        "import hf_ts",
        "",
        f"model = hf_ts.{task}.from_pretrained({source!r})",
        "",
        "# Replace this random table with your own.",
        f"targets = {target_names}",
        f"df = pd.DataFrame(np.random.rand({length}, len(targets)), columns=targets)",
        *(f"df[{name!r}] = {value}" for name, value in (keys | columns).items()),
    ]
    if is_detector:
        comment = "# A pushed detector holds no training data, so it needs earlier normal rows of each series."
        call = f"print(model.predict_df(df.tail({_SCORED_ROWS}), history=df.head({row_count - _SCORED_ROWS})))"
        return "\n".join([*lines, comment, call])
    if not known_names:
        return "\n".join([*lines, "print(model.predict_df(df))"])
    future = f"future_df = df[{[*keys, *known_names]!r}].tail({horizon})"
    return "\n".join([*lines, future, f"print(model.predict_df(df.head({row_count}), future_df))"])


def _is_pandas_frequency(freq: str | None) -> bool:
    """Return whether `pd.date_range` accepts `freq`. Calendars such as trading hours have names of our own."""
    try:
        return to_offset(freq) is not None
    except ValueError:
        return False


def _build_covariate_value(covariate: Mapping[str, Any]) -> str:
    return "1.0" if covariate["levels"] is None else "'example'"


def _build_model_snippet(model: Any, source: str, adapter_base: str | None) -> str:
    config = model.config
    target_names = (config.trained_on or {}).get("target_names") or [None]
    channel_count = getattr(config, "num_channels", None) or len(target_names)
    name = type(model).__name__
    lines = ["import torch", "import hf_ts", "", f"model = hf_ts.{name}.from_pretrained({source!r})"]
    if adapter_base is not None:
        lines[1:] = [
            "import hf_ts",
            "from peft import PeftModel",
            "",
            f"model = PeftModel.from_pretrained(hf_ts.{name}.from_pretrained({adapter_base!r}), {source!r})",
        ]
    lines.append(f"past_values = torch.rand(1, {config.context_length}, {channel_count})  # (batch, time, channels)")
    return "\n".join([*lines, "print(model(past_values=past_values))"])
