"""An epoch of WinoTS's pre-training at the paper's size, on a GPU, over a table shaped like ETTh1's training rows."""

import math

import numpy as np
import pandas as pd
import torch
from timing import SMOKE, Measurements, measure_median_seconds, print_table

from hf_ts import Embedder

ROWS, CHANNELS, BATCH = 8640, 7, 128


def time_epoch(bf16: bool) -> Measurements:
    """The whole `fit` is timed, so reading the table and building the model count too."""
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(ROWS, CHANNELS)).cumsum(0)).add_prefix("channel_")
    steps = 2 if SMOKE else math.ceil(ROWS / BATCH)
    torch.cuda.reset_peak_memory_stats()
    seconds = measure_median_seconds(lambda: Embedder(preset="paper", max_steps=steps, bf16=bf16).fit(table), repeats=3)
    peak = torch.cuda.max_memory_allocated() / 2**30
    return {"precision": "mixed" if bf16 else "float32", "epoch (s)": seconds, "peak GPU memory (GB)": peak}


if __name__ == "__main__":
    if torch.cuda.is_available():
        print_table(f"WinoTS on {torch.cuda.get_device_name()}", [time_epoch(bf16) for bf16 in (True, False)])
    else:
        print("\nThere is no GPU, so its timings are skipped.")
