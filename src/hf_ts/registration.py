"""Registration of the models with the Auto classes, and of the pipelines with `transformers.pipeline`."""

import gc
from functools import cache

# The import path of each pipeline class, below `hf_ts.tasks`.
_PIPELINES = {
    "time-series-forecasting": "forecasting.pipeline.TimeSeriesForecastingPipeline",
    "time-series-anomaly-detection": "anomaly_detection.pipeline.TimeSeriesAnomalyDetectionPipeline",
    "time-series-classification": "classification.pipeline.TimeSeriesClassificationPipeline",
    "time-series-feature-extraction": "embedding.pipeline.TimeSeriesFeatureExtractionPipeline",
}


@cache
def register_with_transformers() -> None:
    """Import each method's package, which registers its models, and add the pipeline tasks."""
    # Garbage collection during the import of torch and transformers frees nothing, and takes a sixth of the time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        from transformers import AutoModelForTimeSeriesPrediction
        from transformers.pipelines import SUPPORTED_TASKS

        from hf_ts.models import adaptive_scale, curve_transformer, gaussian_detection, knn_detection, scaler, winots  # noqa: F401
    finally:
        if was_collecting:
            gc.enable()

    model_classes = {
        "time-series-forecasting": AutoModelForTimeSeriesPrediction,
        "time-series-anomaly-detection": winots.WinoTSForAnomalyDetection,
        "time-series-classification": winots.WinoTSForClassification,
        "time-series-feature-extraction": winots.WinoTSModel,
    }
    for task, path in _PIPELINES.items():
        # Unlike `register_pipeline`, this takes a path, so the class is imported only when it is requested.
        SUPPORTED_TASKS[task] = {"impl": f"hf_ts.tasks.{path}", "pt": (model_classes[task],)}
