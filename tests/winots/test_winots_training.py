import math
import os
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.utils import parameters_to_vector
from transformers import AutoModel, Trainer, TrainerCallback, TrainingArguments

from hf_ts import SeriesSet, TimeSeriesTrainer, TimeSeriesTrainingArguments, WinoTSConfig, WinoTSForPreTraining
from hf_ts.data.standardising import standardised
from hf_ts.models.winots.synthetic import synthetic_corpus
from hf_ts.training.distillation import (
    DistillationArguments,
    DistillationTrainer,
    pretrain,
    pretraining_windows,
)
from hf_ts.training.finetuning import FineTuningArguments, FineTuningTrainer

CORPUS = standardised(synthetic_corpus(100, 128))
BACKBONE = {"width": 16, "ffn_width": 16, "patch_length": 8, "depth": 1, "dropout": 0.1}


def build_model(seed=0, **fields):
    torch.manual_seed(seed)
    sizes = {"projection_width": 32, "bottleneck_width": 16, "num_prototypes": 32}
    return WinoTSForPreTraining(WinoTSConfig(context_length=64, backbone=BACKBONE, **sizes | fields))


def build_arguments(directory, **values):
    return DistillationArguments(
        **{"output_dir": str(directory), "use_cpu": True, "per_device_train_batch_size": 8} | values
    )


def build_trainer(model, args, *callbacks):
    return DistillationTrainer(model, args, train_dataset=pretraining_windows(CORPUS, 64), callbacks=list(callbacks))


def test_schedules_follow_appendix_d1_with_one_step_for_each_epoch(tmp_path):
    model, steps = build_model(), []
    update_teacher, prototypes = model.objective.update_teacher, model.objective.student_head.prototypes
    start = prototypes.detach().clone()

    def record(encoder, momentum, total):
        decaying, exempt = trainer.optimizer.param_groups
        assert exempt["weight_decay"] == 0
        temperature, frozen = model.objective.teacher_temperature, torch.equal(prototypes, start)
        steps.append((decaying["lr"], decaying["weight_decay"], momentum, temperature, frozen, prototypes.grad is None))
        return update_teacher(encoder, momentum, total)

    model.objective.update_teacher = record
    trainer = build_trainer(
        model, build_arguments(tmp_path, max_steps=80, learning_rate=2.5e-4, teacher_momentum=0.9996)
    )
    trainer.train()
    rate, decay, momentum, temperature, frozen, skipped = map(np.array, zip(*steps, strict=True))
    cosine_ramp = (1 - np.cos(np.pi * np.arange(80) / 80)) / 2
    np.testing.assert_allclose(rate[:3], 2.5e-4 * np.arange(3) / 3)
    np.testing.assert_allclose(rate[3:], 1e-6 + (2.5e-4 - 1e-6) * (1 + np.cos(np.pi * np.arange(77) / 77)) / 2)
    np.testing.assert_allclose(decay, 0.04 + 0.06 * cosine_ramp)
    np.testing.assert_allclose(momentum, 0.9996 + 0.0004 * cosine_ramp)
    np.testing.assert_allclose(temperature, np.maximum(0.04, 0.06 - 0.004 * np.arange(80)))
    assert frozen.tolist() == skipped.tolist() == [True] + [False] * 79


def test_teacher_stays_informative_and_the_student_learns_to_match_it(tmp_path):
    torch.manual_seed(0)
    model = WinoTSForPreTraining(WinoTSConfig(context_length=64))
    trainer = build_trainer(
        model, build_arguments(tmp_path, max_steps=200, per_device_train_batch_size=64, logging_steps=40)
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The teacher")
        trainer.train()
    last = [entry for entry in trainer.state.log_history if "loss" in entry][-1]
    assert last["teacher_information"] > 0.5 and last["prototypes_used"] > 4
    # A student that ignored its input could at best predict the teacher's average, at this loss.
    assert last["loss"] < math.log(last["prototypes_used"]) - 0.3


@pytest.mark.parametrize("objective", ["distillation", "jepa"])
@pytest.mark.parametrize("trainer_class", [Trainer, TimeSeriesTrainer])
def test_any_trainer_updates_the_teacher_once_a_step_and_saves_it(trainer_class, objective, tmp_path):
    model, students = build_model(objective=objective), []

    class RecordStudent(TrainerCallback):
        def on_step_end(self, *_, **__):
            students.append(parameters_to_vector(model.objective.student.parameters()).detach())

    expected = initial = parameters_to_vector(model.encoder.parameters())
    arguments_class = TrainingArguments if trainer_class is Trainer else TimeSeriesTrainingArguments
    budget = {"max_steps": 3, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 4, "warmup_steps": 0}
    windows = pretraining_windows(CORPUS, 64).subsample(32)
    args = arguments_class(tmp_path, use_cpu=True, learning_rate=0.01, **budget)
    trainer = trainer_class(model, args, train_dataset=windows, eval_dataset=windows, callbacks=[RecordStudent()])
    trainer.train()
    trainer.save_model()
    for step, student in enumerate(students, 1):
        expected = student.lerp(expected, step / (step + 10))
    assert (expected - initial).abs().max() > 0.01
    torch.testing.assert_close(parameters_to_vector(AutoModel.from_pretrained(tmp_path).parameters()), expected)


def test_a_teacher_with_equal_outputs_for_all_windows_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="collapsed"):
        pretrain(build_model(), CORPUS, build_arguments(tmp_path, max_steps=60, final_teacher_temperature=10.0))


@pytest.mark.parametrize("accumulation", [1, 2])
def test_interrupted_and_resumed_pretraining_ends_with_the_same_teacher_and_center(tmp_path, accumulation):
    class InterruptCallback(TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            if state.global_step == 5:
                raise KeyboardInterrupt

    def build_run_arguments(name):
        saving = {"save_strategy": "steps", "save_steps": 4, "gradient_accumulation_steps": accumulation}
        return build_arguments(tmp_path / name, max_steps=8, **saving)

    uninterrupted, resumed = build_model(), build_model(seed=1)
    build_trainer(uninterrupted, build_run_arguments("uninterrupted")).train()
    with pytest.raises(KeyboardInterrupt):
        build_trainer(build_model(), build_run_arguments("interrupted"), InterruptCallback()).train()
    build_trainer(resumed, build_run_arguments("interrupted")).train(resume_from_checkpoint=True)
    assert uninterrupted.objective.center.any()
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), atol=0, rtol=0)


@pytest.mark.slow
def test_two_processes_share_one_teacher_and_one_center_made_from_both_batches(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    launch += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(port)]
    script = Path(__file__).with_name("pretrain_in_two_processes.py")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    subprocess.run([*launch, script, tmp_path], env=environment, check=True, timeout=600)

    first, second = (load_file(tmp_path / f"{rank}.safetensors") for rank in range(2))
    assert first["world_size"] == 2
    logits = first.pop("logits"), second.pop("logits")
    assert not torch.allclose(*logits)
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close(first["objective.center"], 0.1 * 0.9 ** torch.tensor([2, 1, 0]) @ (sum(logits) / 2))


@pytest.mark.parametrize(("name", "fraction"), [("timemixer", 1.0), ("timemixer", 0.25), ("itransformer", 0.5)])
def test_synthetic_share_of_the_windows_is_not_from_the_data(tmp_path, name, fraction, monkeypatch):
    monkeypatch.setattr("hf_ts.training.distillation._SYNTHETIC_VALUES", 2**13)
    model, batches = WinoTSForPreTraining(WinoTSConfig(context_length=16, backbone={"name": name})), []
    model.register_forward_pre_hook(lambda _, __, batch: batches.append(batch["past_values"]), with_kwargs=True)
    args = build_arguments(tmp_path, max_steps=2, per_device_train_batch_size=128, synthetic_share=fraction)
    pretrain(model, SeriesSet.from_arrays([np.zeros((40, 3))]), args)
    assert torch.cat(batches).any(dim=(1, 2)).float().mean() == pytest.approx(fraction, abs=0.08)


def test_fine_tuning_rate_equals_torch_one_cycle(tmp_path):
    args = FineTuningArguments(output_dir=str(tmp_path), use_cpu=True, learning_rate=1e-4)
    trainer = FineTuningTrainer(build_model(), args)
    scheduler = trainer.create_scheduler(50, trainer.create_optimizer())
    reference = torch.optim.lr_scheduler.OneCycleLR(torch.optim.Adam([torch.zeros(1)]), 1e-4, total_steps=50)
    for _ in range(50):
        assert scheduler.get_last_lr() == pytest.approx(reference.get_last_lr(), rel=1e-6)
        for each in (scheduler, reference):
            each.optimizer.step()
            each.step()


def test_series_are_standardized_each_by_its_own_statistics():
    wave = np.sin(np.arange(50.0))
    values = standardised(SeriesSet.from_arrays([1e9 + wave, 1e-9 * wave, np.full(7, 0.1)])).values[:, 0]
    np.testing.assert_allclose(values[:100], np.tile((wave - wave.mean()) / wave.std(), 2), atol=1e-5)
    assert not values[100:].any()
