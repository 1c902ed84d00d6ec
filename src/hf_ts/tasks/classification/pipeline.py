"""The class behind `pipeline("time-series-classification", model=...)`."""

from hf_ts.tasks.classification.classifier import Classifier
from hf_ts.tasks.pipeline import TimeSeriesPipeline


class TimeSeriesClassificationPipeline(TimeSeriesPipeline):
    """Returns the result of `Classifier.predict_df`: `label` and `probability` for each series."""

    task_name = "time-series-classification"
    task_class = Classifier
