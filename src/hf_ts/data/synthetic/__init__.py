"""The generator of the synthetic series on which the `base` checkpoint is pretrained."""

from hf_ts.data.synthetic.dataset import SyntheticSeries, generate_batch

__all__ = ["SyntheticSeries", "generate_batch"]
