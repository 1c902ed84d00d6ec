"""The class behind `pipeline("time-series-feature-extraction", model=...)`."""

from hf_ts.tasks.embedding.embedder import Embedder
from hf_ts.tasks.pipeline import TimeSeriesPipeline


class TimeSeriesFeatureExtractionPipeline(TimeSeriesPipeline):
    """Returns the result of `Embedder.predict_df`: `dim_0`, `dim_1` and so on for each series."""

    task_name = "time-series-feature-extraction"
    task_class = Embedder
