"""Score a checkpoint with fev (`pip install --no-deps fev`), the forecast evaluation library of the Chronos authors.

    python examples/evaluate_with_fev.py CHECKPOINT DATA.parquet --horizon 12 --seasonality 12

DATA is a long table with text ids, or a Hub dataset such as `autogluon/fev_datasets` with `--config`.
"""

import argparse
import json
import os
import time

os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # `datasets` would report even the reading of a local file.

import datasets
import fev
from fev.utils import convert_forecast_df_to_predictions

from hf_ts import Forecaster

fev.utils.PatchedDownloadConfig = datasets.DownloadConfig  # fev 0.10's subclass fails on `datasets` 5.


def evaluate_forecaster(forecaster: Forecaster, task: fev.Task, trained_on_this_dataset: bool) -> dict:
    predictions, seconds = [], 0.0
    for window in task.iter_windows():
        history, _, _ = fev.convert_input_data(window, adapter="pandas")
        start_time = time.perf_counter()
        forecast = forecaster.predict_df(
            history,
            id_column=task.id_column,
            timestamp_column=task.timestamp_column,
            target=task.target_columns,
            prediction_length=task.horizon,
            quantile_levels=task.quantile_levels,
        )
        seconds += time.perf_counter() - start_time
        # fev matches forecasts to series by position alone.
        forecast = history[[task.id_column]].drop_duplicates().merge(forecast, on=task.id_column)
        predictions.append(
            convert_forecast_df_to_predictions(forecast, task.horizon, task.quantile_levels, task.target_columns)
        )
    return task.evaluation_summary(
        predictions, model_name="hf_ts", inference_time_s=seconds, trained_on_this_dataset=trained_on_this_dataset
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("data")
    parser.add_argument("--config", help="the config of a Hub dataset")
    parser.add_argument("--horizon", type=int, required=True)
    parser.add_argument("--n-windows", type=int, default=1)
    parser.add_argument("--seasonality", type=int, default=1)
    parser.add_argument("--id-column", default="id")
    parser.add_argument("--timestamp-column", default="timestamp")
    parser.add_argument("--target", default="target")
    parser.add_argument("--zero-shot", action="store_true", help="state that the model was trained on other data")
    options = parser.parse_args()
    task = fev.Task(
        dataset_path=options.data,
        dataset_config=options.config,
        horizon=options.horizon,
        num_windows=options.n_windows,
        seasonality=options.seasonality,
        id_column=options.id_column,
        timestamp_column=options.timestamp_column,
        target=options.target,
        eval_metric="MASE",
        extra_metrics=["WQL"],
        quantile_levels=[0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9],
    )
    summary = evaluate_forecaster(Forecaster.from_pretrained(options.checkpoint), task, not options.zero_shot)
    print(json.dumps(summary, indent=2))


if __name__ == "__main__":
    main()
