import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel

from hf_ts import Forecaster, SeriesSet, get_checkpoint_path
from hf_ts.tasks.forecasting.base_finetuning import fine_tune_base


def fine_tune(arrays, **options):
    model = AutoModel.from_pretrained(get_checkpoint_path("base"))
    run_context = Forecaster(4, device="cpu", **options).build_run_context()
    return model, fine_tune_base(run_context, model, SeriesSet.from_arrays(arrays), 4, (4,))


def test_fine_tuning_lowers_the_loss_on_new_series_of_the_same_process():
    # Negative autocorrelation is rare in the pretraining data.
    noise = np.random.default_rng(0).normal(size=(64, 41))
    values = 10 + noise[:, 1:] - 0.95 * noise[:, :-1]
    model, _ = fine_tune(list(values[:32]), max_steps=12, learning_rate=1e-3)
    unseen = torch.tensor(values[32:, :, None])
    batch = {"past_values": unseen[:, :-4], "future_values": unseen[:, -4:], "season_lengths": (4,)}
    assert model(**batch).loss < AutoModel.from_pretrained(get_checkpoint_path("base"))(**batch).loss
    assert model.config.season_lengths == [4]


def test_series_that_are_too_short_to_validate_are_not_trained_on():
    _, trainer = fine_tune([np.arange(5.0)])
    assert trainer is None


def test_lora_targets_all_linear_layers_of_a_forecaster_that_contains_base():
    values = np.random.default_rng(0).normal(size=60)
    model = Forecaster(3, max_steps=0, device="cpu").fit_series(SeriesSet.from_arrays([values])).model
    adapted = get_peft_model(model, LoraConfig(r=1, target_modules="all-linear"))
    assert any("query_key_value.lora_A" in name for name, _ in adapted.named_parameters())
