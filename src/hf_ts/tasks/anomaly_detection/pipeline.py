"""The class behind `pipeline("time-series-anomaly-detection", model=...)`."""

from hf_ts.tasks.anomaly_detection.detector import AnomalyDetector
from hf_ts.tasks.pipeline import TimeSeriesPipeline


class TimeSeriesAnomalyDetectionPipeline(TimeSeriesPipeline):
    """Returns the result of `AnomalyDetector.predict_df`: `score` and `is_anomaly` for each row."""

    task_name = "time-series-anomaly-detection"
    task_class = AnomalyDetector
    array_keywords = ("history",)
