"""The contracts of `transformers.Trainer` that `TimeSeriesTrainer` keeps."""

import json

import datasets
import numpy as np
import pytest
import torch
from hub_stand_in import use_hub
from tiny_models import CONTEXT, HORIZON, backbone_config, tiny_adaptive_scale, tiny_winots
from transformers import AutoModel, Trainer, TrainingArguments, default_data_collator

import hf_ts
from hf_ts import InputError, TimeSeriesTrainer, TimeSeriesTrainingArguments

# The offset is beyond float32's precision, so a collator that converts to it gives another loss.
VALUES = 1e8 + np.sin(np.arange(100) / 2) + 0.1 * np.random.default_rng(0).normal(size=100)
ORIGINS = range(CONTEXT, CONTEXT + 20)
WINDOWS = hf_ts.Windows(
    hf_ts.SeriesSet.from_arrays([VALUES]), CONTEXT, HORIZON, np.array([ORIGINS.start]), np.array([ORIGINS.stop])
)
EXAMPLES = [
    {"past_values": VALUES[origin - CONTEXT : origin], "future_values": VALUES[origin : origin + HORIZON], "id": "a"}
    for origin in ORIGINS
]
DATASETS = {"Windows": WINDOWS, "list": EXAMPLES, "Dataset": datasets.Dataset.from_list(EXAMPLES)}
ARGUMENTS_CLASSES = [TrainingArguments, TimeSeriesTrainingArguments]


def build_model():
    return tiny_adaptive_scale(backbone_config())


@pytest.fixture
def build_arguments(tmp_path):
    def build(arguments_class=TimeSeriesTrainingArguments, **values):
        sizes = {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 8}
        return arguments_class(tmp_path / "run", **{"use_cpu": True, "disable_tqdm": True} | sizes | values)

    return build


def record_training_batches(model):
    batches = []

    def record(module, args, kwargs):
        if module.training:
            batches.append(kwargs["past_values"])

    model.register_forward_pre_hook(record, with_kwargs=True)
    return batches


def compute_mae(prediction):
    return {"mae": np.abs(prediction.predictions[0] - prediction.label_ids).mean()}


@pytest.mark.parametrize("name", DATASETS)
@pytest.mark.parametrize(
    ("arguments_class", "budget"),
    [(TrainingArguments, {}), (TimeSeriesTrainingArguments, {}), (TimeSeriesTrainingArguments, {"max_steps": -1})],
)
def test_each_epoch_visits_every_window_once(name, arguments_class, budget, build_arguments):
    model = build_model()
    batches = record_training_batches(model)
    arguments = build_arguments(arguments_class, num_train_epochs=2, **budget)
    assert TimeSeriesTrainer(model, arguments, train_dataset=DATASETS[name]).train().global_step == 6
    for epoch in (batches[:3], batches[3:]):
        assert sorted(torch.cat(epoch)[:, -1, 0].tolist()) == sorted(VALUES[origin - 1] for origin in ORIGINS)


@pytest.mark.parametrize("name", DATASETS)
def test_evaluate_and_predict_match_the_model(name, build_arguments):
    model, dataset = build_model(), DATASETS[name]
    batch = WINDOWS.gather_batch(np.arange(20))
    with torch.no_grad():
        expected = model(**batch)
    plain = TimeSeriesTrainer(model, build_arguments(TrainingArguments))
    loss = plain.evaluate(dataset, metric_key_prefix="holdout")["holdout_loss"]
    assert loss == pytest.approx(expected.selection_loss.item(), rel=1e-5)

    output = TimeSeriesTrainer(model, build_arguments(), compute_metrics=compute_mae).predict(dataset)
    np.testing.assert_allclose(output.predictions[0], expected.prediction_outputs, rtol=0, atol=1e-4)
    assert output.metrics["test_loss"] == pytest.approx(loss, rel=1e-5)
    mae = (expected.prediction_outputs - batch["future_values"]).abs().mean().item()
    assert output.metrics["test_mae"] == pytest.approx(mae, rel=1e-4)


@pytest.mark.parametrize("channel_count", [1, 2])
def test_whole_series_train_and_are_evaluated_on_their_last_steps(channel_count, build_arguments):
    arrays = [np.stack([VALUES, -VALUES][:channel_count])[:, :length] for length in (100, 30)]
    targets = [array.squeeze().tolist() for array in arrays]
    dataset = datasets.Dataset.from_dict({"item_id": ["a", "b"], "target": targets, "feat_static_cat": [[0], [1]]})
    trainer = TimeSeriesTrainer(build_model(), build_arguments(max_steps=2), train_dataset=dataset)
    assert trainer.train().global_step == 2
    np.testing.assert_array_equal(trainer.predict(dataset).label_ids, [array.T[-HORIZON:] for array in arrays])


def test_windows_of_unequal_length_are_padded_and_none_is_missing(build_arguments):
    dataset = datasets.Dataset.from_dict({"past_values": [[1.0, None, 3.0, 2.0], [5.0, 4.0]]})
    model = build_model()
    expected = model(past_values=torch.tensor([[1, np.nan, 3, 2], [np.nan, np.nan, 5, 4]]).double()[..., None])
    predictions = TimeSeriesTrainer(model, build_arguments()).predict(dataset).predictions
    np.testing.assert_array_equal(predictions[0], expected.prediction_outputs.detach())


def test_a_classifier_trains_on_labels_with_the_default_label_names(build_arguments):
    cases = np.random.default_rng(0).normal(size=(8, CONTEXT, 2))
    dataset = datasets.Dataset.from_dict({"past_values": cases, "label": [0, 1] * 4})
    trainer = TimeSeriesTrainer(tiny_winots("WinoTSForClassification"), build_arguments(max_steps=1), None, dataset)
    trainer.train()
    output = trainer.predict(dataset)
    assert output.predictions.shape == (8, 2) and output.label_ids.tolist() == [0, 1] * 4


@pytest.mark.parametrize("is_greater_better", [True, False])
def test_metric_for_best_model_selects_the_weights(is_greater_better, build_arguments):
    arguments = build_arguments(
        max_steps=6, num_evaluations=3, metric_for_best_model="mae", greater_is_better=is_greater_better
    )
    trainer = TimeSeriesTrainer(build_model(), arguments, None, WINDOWS, WINDOWS, compute_metrics=compute_mae)
    trainer.train()
    history = [entry["eval_mae"] for entry in trainer.state.log_history if "eval_mae" in entry]
    assert len(set(history)) == 4
    assert trainer.evaluate()["eval_mae"] == (max if is_greater_better else min)(history)


def test_plain_arguments_train_exactly_as_under_the_stock_trainer(build_arguments):
    weights = []
    for trainer_class in (Trainer, TimeSeriesTrainer):
        arguments = build_arguments(TrainingArguments, num_train_epochs=1, learning_rate=1.0)
        trainer = trainer_class(build_model(), arguments, train_dataset=WINDOWS, eval_dataset=WINDOWS)
        trainer.train()
        weights.append(trainer.model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert any(not weight.equal(weights[0][key]) for key, weight in build_model().state_dict().items())


def test_the_stock_trainer_evaluates_windows(build_arguments):
    model = build_model()
    output = Trainer(model, build_arguments(), compute_metrics=compute_mae).predict(WINDOWS)
    expected = TimeSeriesTrainer(model, build_arguments(), compute_metrics=compute_mae).predict(WINDOWS)
    assert output.metrics["test_mae"] == expected.metrics["test_mae"]


@pytest.mark.parametrize("budget", [{"max_steps": 1}, {"num_train_epochs": 1}], ids=str)
def test_data_seed_alone_sets_the_batches(budget, build_arguments):
    def get_first_batch(**seeds):
        batches = record_training_batches(model := build_model())
        TimeSeriesTrainer(model, build_arguments(**budget, **seeds), train_dataset=WINDOWS).train()
        return batches[0]

    first = get_first_batch(seed=0, data_seed=1)
    assert first.equal(get_first_batch(seed=5, data_seed=1)) and not first.equal(get_first_batch(seed=0, data_seed=2))


def test_data_collator_and_compute_loss_func_are_called(build_arguments):
    def collate_doubled(examples):
        return {key: 2 * tensor for key, tensor in default_data_collator(examples).items()}

    def compute_mean_label(outputs, labels, num_items_in_batch):
        return labels.mean() + 0 * outputs.loss

    batches = record_training_batches(model := build_model())
    trainer = TimeSeriesTrainer(
        model, build_arguments(max_steps=1), collate_doubled, WINDOWS, WINDOWS, compute_loss_func=compute_mean_label
    )
    trainer.train()
    assert batches[0].mean() == pytest.approx(2e8) and trainer.evaluate()["eval_loss"] == pytest.approx(2e8)


def test_model_init_starts_each_run_from_new_weights_and_keeps_its_best(build_arguments):
    arguments = build_arguments(max_steps=4, num_evaluations=2, ema_decay=0.5)
    trainer = TimeSeriesTrainer(args=arguments, model_init=build_model, train_dataset=WINDOWS, eval_dataset=WINDOWS)
    for _ in range(2):
        trainer.train()
        assert trainer.best_weights.best_step == 4
        assert trainer.evaluate()["eval_loss"] == trainer.best_weights.best_loss < float("inf")


def test_named_evaluation_sets_and_epoch_strategy_apply_under_a_step_budget(build_arguments):
    values = {"max_steps": 6, "num_evaluations": 0, "eval_strategy": "epoch"}
    trainer = TimeSeriesTrainer(build_model(), build_arguments(**values), None, WINDOWS, DATASETS)
    trainer.train()
    assert [entry["step"] for entry in trainer.state.log_history if "eval_list_loss" in entry] == [3, 6]


@pytest.mark.parametrize(
    "values",
    [
        {"neftune_noise_alpha": 5.0},
        {"label_smoothing_factor": 0.1},
        {"metric_for_best_model": "accuracy"},
        {"hub_strategy": "checkpoint", "push_to_hub": True},
    ],
    ids=str,
)
def test_an_argument_that_cannot_apply_is_refused_before_the_first_step(values, build_arguments):
    batches = record_training_batches(model := build_model())
    with pytest.raises(InputError, match=next(iter(values))):
        TimeSeriesTrainer(model, build_arguments(**values), None, WINDOWS, WINDOWS).train()
    assert not batches


def test_a_table_with_one_row_for_each_time_is_refused(build_arguments):
    dataset = datasets.Dataset.from_dict({"step": [0, 1], "target": [1.0, 2.0]})
    with pytest.raises(InputError, match="task class"):
        TimeSeriesTrainer(build_model(), build_arguments(), train_dataset=dataset).train()


def test_a_run_of_another_format_is_not_resumed(build_arguments, tmp_path):
    build_model().save_pretrained(tmp_path / "old")
    path = tmp_path / "old" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 1}))
    with pytest.raises(InputError, match="format version 1"):
        TimeSeriesTrainer(build_model(), build_arguments(), train_dataset=WINDOWS).train(tmp_path / "old")


def test_a_full_disk_while_saving_the_optimizer_is_an_os_error(build_arguments, monkeypatch):
    def fail_to_save(*args, **kwargs):
        raise RuntimeError("file write failed")

    monkeypatch.setattr(torch, "save", fail_to_save)
    with pytest.raises(OSError, match="disk space"):
        TimeSeriesTrainer(build_model(), build_arguments(save_seconds=0), train_dataset=WINDOWS).train()


@pytest.mark.parametrize("arguments_class", ARGUMENTS_CLASSES)
def test_pushes_hold_only_the_checkpoint_and_its_card(arguments_class, build_arguments, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "notes.txt").write_text("private")
    values = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "hub_model_id": "org/model"}
    with use_hub(tmp_path / "home") as hub:
        arguments = build_arguments(arguments_class, push_to_hub=True, **values)
        trainer = TimeSeriesTrainer(build_model(), arguments, None, WINDOWS, WINDOWS, compute_metrics=compute_mae)
        assert not hub.repositories
        trainer.train()
        mae = trainer.evaluate()["eval_mae"]
        trainer.push_to_hub(tags=["example"])
        loaded = AutoModel.from_pretrained("org/model")
    repository = hub.repositories["org/model"]
    assert set(repository.files) == {"README.md", "config.json", "hf_ts_classes.py", "model.safetensors"}
    assert repository.private and len(repository.history) >= 3
    assert f"{mae:.4g}" in repository.files["README.md"].decode()
    assert not list((tmp_path / "run").rglob("training_args.bin"))
    torch.testing.assert_close(loaded.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)


def test_a_failed_push_neither_ends_training_nor_loses_the_model(build_arguments, tmp_path):
    values = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "hub_model_id": "org/model"}
    with use_hub(tmp_path / "home") as hub:
        trainer = TimeSeriesTrainer(build_model(), build_arguments(push_to_hub=True, **values), None, WINDOWS)
        hub.commit_status = 400
        with pytest.warns(UserWarning, match="Training continues"):
            assert trainer.train().global_step == 2
        with pytest.raises(InputError, match="failed"):
            trainer.push_to_hub()
    torch.testing.assert_close(AutoModel.from_pretrained(tmp_path / "run").state_dict(), trainer.model.state_dict())


class TestDevices:
    """Accelerators are mocked where transformers detects them, and no tensor leaves the CPU."""

    @pytest.fixture
    def four_gpus(self, monkeypatch):
        cpu = torch.device("cpu")
        monkeypatch.setattr("accelerate.PartialState.set_device", lambda state: setattr(state, "device", cpu))
        monkeypatch.setattr("accelerate.PartialState.default_device", cpu)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)

    def test_several_gpus_without_a_launcher_count_as_one(self, four_gpus, build_arguments):
        plain = build_arguments(TrainingArguments, use_cpu=False)
        assert (plain.n_gpu, plain.train_batch_size) == (4, 32)
        for arguments in (build_arguments(use_cpu=False), TimeSeriesTrainingArguments.from_arguments(plain)):
            assert (arguments.n_gpu, arguments.train_batch_size, str(arguments.device)) == (1, 8, "cuda:0")
        assert str(build_arguments(use_cpu=False, device_index=2).device) == "cuda:2"

    def test_the_model_is_not_wrapped_in_data_parallel(self, build_arguments, monkeypatch):
        monkeypatch.setattr(TrainingArguments, "n_gpu", property(lambda arguments: 4))
        trainer = TimeSeriesTrainer(build_model(), build_arguments(TrainingArguments, max_steps=1), None, WINDOWS)
        batches = record_training_batches(trainer.model)
        trainer.train()
        assert trainer.model_wrapped is trainer.model and len(batches[0]) == 8
        with pytest.raises(InputError, match="accelerate launch"):  # What `nn.DataParallel` calls for each GPU.
            trainer.model._replicate_for_data_parallel()

    def test_mps_is_never_chosen(self, build_arguments, monkeypatch, tmp_path):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
        monkeypatch.setattr("transformers.training_args.is_torch_mps_available", lambda: True)
        plain = build_arguments(TrainingArguments, use_cpu=False)
        assert plain.device.type == "mps"
        for arguments in (plain, build_arguments(use_cpu=False)):
            assert TimeSeriesTrainer(build_model(), arguments).model.device.type == "cpu"
        build_model().save_pretrained(tmp_path / "model")
        assert AutoModel.from_pretrained(tmp_path / "model", device_map="auto").device.type == "cpu"
