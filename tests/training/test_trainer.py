import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import TrainerCallback

import hf_ts
from hf_ts.training import callbacks as callbacks_module

TIME = np.arange(400)
WAVE = hf_ts.SeriesSet.from_arrays([np.sin(TIME / 2) + 0.1 * np.random.default_rng(0).normal(size=400)])


def build_windows(first, stop):
    return hf_ts.Windows(WAVE, 16, 4, np.array([first]), np.array([stop]))


def build_trainer(directory, callbacks=None, **arguments):
    torch.manual_seed(0)
    network = hf_ts.BackboneConfig(width=16, ffn_width=16, depth=1, dropout=0.1)
    config = hf_ts.AdaptiveScaleConfig(context_length=16, prediction_length=4, forecaster_config=network)
    arguments = {"max_steps": 30, "per_device_train_batch_size": 16, "learning_rate": 1e-2} | arguments
    return hf_ts.TimeSeriesTrainer(
        hf_ts.AdaptiveScaleForPrediction(config),
        hf_ts.TimeSeriesTrainingArguments(output_dir=str(directory), use_cpu=True, **arguments),
        train_dataset=build_windows(16, 300),
        eval_dataset=build_windows(300, 397),
        callbacks=callbacks,
    )


def get_validation_losses(trainer):
    return [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]


def test_training_ends_with_the_best_validated_weights(tmp_path):
    trainer = build_trainer(tmp_path, ema_decay=0.8)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    best = min(get_validation_losses(trainer))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(best)
    assert best < before / 2


def test_step_zero_is_kept_when_training_only_worsens_the_loss_and_patience_stops_the_run(tmp_path):
    trainer = build_trainer(tmp_path, learning_rate=30.0, patience=2)
    before = {name: value.clone() for name, value in trainer.model.state_dict().items()}
    trainer.train()
    assert (trainer.best_weights.best_step, trainer.state.global_step) == (0, 6)
    torch.testing.assert_close(trainer.model.state_dict(), before, rtol=0, atol=0)


def test_validation_counts_the_last_partial_batch(tmp_path):
    trainer = build_trainer(tmp_path, per_device_eval_batch_size=40)
    expected = trainer.model.eval()(**trainer.eval_dataset.gather_batch(np.arange(97))).selection_loss
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected.item())


class InterruptCallback(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 8:
            raise KeyboardInterrupt


def test_resumed_run_ends_exactly_like_an_uninterrupted_one(tmp_path):
    options = {"max_steps": 14, "ema_decay": 0.8, "num_evaluations": 3}
    uninterrupted = build_trainer(tmp_path / "uninterrupted", **options)
    uninterrupted.train()
    with pytest.raises(KeyboardInterrupt):
        build_trainer(tmp_path, [InterruptCallback()], save_seconds=0, **options).train()
    (tmp_path / "checkpoint-8" / "trainer_state.json").unlink()  # As if killed while saving.
    resumed = build_trainer(tmp_path, **options)
    resumed.train(resume_from_checkpoint=True)
    assert resumed._initial_global_step == 7
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), rtol=0, atol=0)


def test_time_limit_ends_the_run_and_its_learning_rate_schedule(tmp_path, monkeypatch):
    monkeypatch.setattr(callbacks_module, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    trainer = build_trainer(tmp_path, max_steps=10_000, time_limit=20)
    trainer.train()
    assert trainer.state.global_step == 20
    assert len(get_validation_losses(trainer)) == 11
    assert trainer.lr_scheduler.get_last_lr()[0] < 1e-4


def test_arguments_made_before_a_run_in_mixed_precision_still_train_in_their_own(tmp_path):
    model, plain = (first := build_trainer(tmp_path, max_steps=2)).model, first.args
    build_trainer(tmp_path, max_steps=2, bf16=True).train()
    trainer = hf_ts.TimeSeriesTrainer(model, plain, train_dataset=build_windows(16, 300))
    trainer.train()
    assert (trainer.accelerator.mixed_precision, trainer.state.global_step) == ("no", 2)
