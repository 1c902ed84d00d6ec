"""The class behind `pipeline("time-series-forecasting", model=...)`."""

from typing import Any

import pandas as pd

from hf_ts.tasks.forecasting.forecaster import Forecaster
from hf_ts.tasks.pipeline import TimeSeriesPipeline


class TimeSeriesForecastingPipeline(TimeSeriesPipeline):
    """Returns the forecast of `Forecaster.predict_df`: one row for each series, target and future step."""

    task_name = "time-series-forecasting"
    task_class = Forecaster

    def __call__(self, inputs: Any, future_df: Any = None, **options: Any) -> pd.DataFrame | list[pd.DataFrame]:
        """As in `TimeSeriesPipeline`. `future_df` holds the future values of the known covariates."""
        if future_df is not None:
            options["future_df"] = future_df
        return super().__call__(inputs, **{"batch_size": self._batch_size} | options)
