"""Run by `test_two_processes.py` under `accelerate launch`: trains each method and records this rank's state."""

import json
import os
import sys
from pathlib import Path

import pandas as pd
import torch
from safetensors.torch import save_file
from transformers import PreTrainedModel

from hf_ts import Forecaster, TimeSeriesTrainer, Windows

directory, rank = Path(sys.argv[1]), os.environ["RANK"]
records: dict[str, list] = {}
validate, save = TimeSeriesTrainer._compute_mean_loss, PreTrainedModel.save_pretrained
gather, sample = Windows.gather_batch, Windows.sample


def record_validation(trainer, dataset):
    indices = []
    Windows.gather_batch = lambda windows, batch_indices: (
        indices.extend(batch_indices.tolist()),
        gather(windows, batch_indices),
    )[1]
    loss = validate(trainer, dataset)
    Windows.gather_batch = gather
    weights = sum(weight.double().sum().item() for weight in trainer.model.parameters())
    records["validations"].append({"windows": len(dataset), "scored": indices, "loss": loss, "weights": weights})
    return loss


def record_sample(windows, generator, size):
    batch = sample(windows, generator, size)
    records["batches"].append(batch["past_values"].nansum().item())
    return batch


def record_save(model, *args, **kwargs):
    records["saves"].append(type(model).__name__)
    save(model, *args, **kwargs)


TimeSeriesTrainer._compute_mean_loss, PreTrainedModel.save_pretrained = record_validation, record_save
Windows.sample = record_sample
for method, settings in json.loads(sys.argv[2]).items():
    records = {"validations": [], "saves": [], "batches": []}
    forecaster = Forecaster(4, method, device="cpu", **settings).fit(pd.read_parquet(directory / "sales.parquet"))
    forecaster.save_pretrained(directory / method)
    state = {name: value.contiguous().clone() for name, value in forecaster.model.state_dict().items()}
    save_file(state, directory / f"{method}-{rank}.safetensors")
    record = records | {"world_size": torch.distributed.get_world_size(), "run": forecaster.report["run"]}
    (directory / f"{method}-{rank}.json").write_text(json.dumps(record))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
