"""Two CPU processes under `accelerate launch`, which is how several GPUs or machines run too."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file
from safetensors.torch import load_file
from tiny_models import save_llm

from hf_ts import Forecaster

pytestmark = pytest.mark.slow

CONFIGS = Path(__file__).parents[2] / "examples" / "accelerate"
METHODS = ("adaptive-scale", "scaler", "winots")
# Batches of 7 leave the processes unequal numbers of the validation windows.
BUDGET = {"max_steps": 4, "num_evaluations": 2, "per_device_train_batch_size": 8, "per_device_eval_batch_size": 7}


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("distributed")
    walks = 100 + np.random.default_rng(0).normal(size=(90, 3)).cumsum(0)
    frame = pd.DataFrame(walks, columns=list("abc")).assign(date=pd.date_range("2024-01-01", periods=90))
    frame.to_parquet(run_directory / "sales.parquet")
    settings = dict.fromkeys(METHODS, BUDGET) | {"scaler": BUDGET | {"llm": str(save_llm(run_directory / "llm"))}}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", CONFIGS / "multi_gpu.yaml"]
    launch += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(port)]
    script = [Path(__file__).with_name("train_each_method.py"), run_directory, json.dumps(settings)]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    run = subprocess.run([*launch, *script], env=environment, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr[-5000:]
    return run_directory


def read_records(run_directory, method):
    return [json.loads((run_directory / f"{method}-{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("method", METHODS)
def test_both_ranks_end_with_equal_weights(run_directory, method):
    for record in read_records(run_directory, method):
        assert (record["world_size"], record["run"]["steps"]) == (2, 4)
    first, second = (load_file(run_directory / f"{method}-{rank}.safetensors") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("method", METHODS)
def test_the_ranks_learn_together_from_different_batches(run_directory, method):
    """The final weights could be equal merely because both ranks went back to those of step 0."""
    first, second = (record["validations"] for record in read_records(run_directory, method))
    assert [one["weights"] for one in first] == [other["weights"] for other in second]
    assert len({one["weights"] for one in first}) >= 3
    first, second = (record["batches"] for record in read_records(run_directory, method))
    assert first[-1] != second[-1]


@pytest.mark.parametrize("method", METHODS)
def test_each_validation_window_is_scored_once(run_directory, method):
    first, second = (record["validations"] for record in read_records(run_directory, method))
    assert len(first) >= 3
    for one, other in zip(first, second, strict=True):
        assert one["scored"] and other["scored"]
        assert sorted(one["scored"] + other["scored"]) == list(range(one["windows"]))
        assert one["loss"] == other["loss"]


@pytest.mark.parametrize("method", METHODS)
def test_one_rank_writes_one_checkpoint_that_holds_those_weights(run_directory, method):
    assert [len(record["saves"]) for record in read_records(run_directory, method)] == [1, 0]
    saved = Forecaster.from_pretrained(run_directory / method, device="cpu").model.state_dict()
    torch.testing.assert_close(saved, load_file(run_directory / f"{method}-1.safetensors"), rtol=0, atol=0)


def test_accelerate_accepts_the_config_for_several_machines():
    config = load_config_from_file(str(CONFIGS / "multi_node.yaml"))
    assert config.num_machines > 1
    assert config.num_processes % config.num_machines == 0
