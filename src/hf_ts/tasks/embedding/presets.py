"""The context length of a pre-trained encoder under each preset."""

from collections.abc import Callable

import numpy as np

from hf_ts.data.series import SeriesSet
from hf_ts.tasks.pretraining import PAPER_CONTEXT

MIN_CONTEXT = 8


def _compute_default_context(series: SeriesSet) -> int:
    """A context beyond the upper quartile of the lengths would be mostly padding."""
    return int(np.clip(np.quantile(series.lengths, 0.75), MIN_CONTEXT, PAPER_CONTEXT))


CONTEXT_LENGTHS: dict[str, Callable[[SeriesSet], int]] = {
    "default": _compute_default_context,
    "paper": lambda _: PAPER_CONTEXT,
}
