"""The base class of the local `evaluate` modules, each of which wraps one function of `hf_ts.metrics`."""

from abc import abstractmethod
from typing import Any

import evaluate
import numpy as np
from datasets import Features, List, Value


class ArrayMetric(evaluate.Metric):
    """`compute(predictions=..., references=...)`, with a number or a nested list of numbers for each item."""

    @staticmethod
    @abstractmethod
    def compute_score(*arguments: Any, **options: Any) -> float: ...

    def _info(self) -> evaluate.MetricInfo:
        number, text = Value("float64"), Value("string")
        nested = [number, List(number), List(List(number)), List(List(List(number)))]
        # Predictions may have one more axis than references: their quantiles, or the two bounds of an interval.
        pairs = [(text, text), *zip(nested, nested, strict=True), *zip(nested[1:], nested, strict=False)]
        return evaluate.MetricInfo(
            description=self.compute_score.__doc__ or "",
            citation="",
            features=[
                Features({"predictions": prediction_type, "references": reference_type})
                for prediction_type, reference_type in pairs
            ],
        )

    def _compute(self, predictions: list[Any], references: list[Any], **options: Any) -> dict[str, float]:
        return {self.name: self.compute_score(np.asarray(references), np.asarray(predictions), **options)}
