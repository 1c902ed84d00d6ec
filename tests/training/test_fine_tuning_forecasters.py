"""`TimeSeriesTrainer` and PEFT on a fitted stack and on the `base` model."""

import datasets
import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny_models import HORIZON, backbone_config, tiny_adaptive_scale, windows
from transformers import AutoModel, TrainingArguments

from hf_ts import InputError, TimeSeriesTrainer, get_checkpoint_path
from hf_ts.estimators.stacking import MEMBERS

VALUES = windows(2, 1, 80).double()
PAST, FUTURE = VALUES[:, :-HORIZON], VALUES[:, -HORIZON:]
SERIES = datasets.Dataset.from_dict({"target": VALUES[..., 0].tolist()})


@pytest.fixture
def stack():
    """A stack in which `base` has all the weight, and reads more steps than the network."""
    model = tiny_adaptive_scale(backbone_config(), use_base=True)
    model.members["base"].load_packaged_weights()
    for weights in (model.stacking.point_weights, model.stacking.interval_weights):
        weights.copy_(torch.tensor([name == "base" for name in MEMBERS]))
    return model


@pytest.fixture
def build_trainer(tmp_path):
    arguments = TrainingArguments(tmp_path, max_steps=2, learning_rate=1e-2, per_device_train_batch_size=2)
    arguments.save_strategy = "no"
    return lambda model: TimeSeriesTrainer(model, arguments, train_dataset=SERIES, eval_dataset=SERIES)


@torch.no_grad()
def predict_point(model):
    return model.eval()(past_values=PAST).prediction_outputs


def test_training_a_network_without_weight_is_refused(stack, build_trainer):
    with pytest.raises(InputError, match="no weight"):
        build_trainer(get_peft_model(stack, LoraConfig(target_modules=["embedding"]))).train()


def test_lora_adapts_the_base_member_of_a_stack(stack, build_trainer, tmp_path):
    initial = predict_point(stack)
    model = get_peft_model(stack, LoraConfig(target_modules="all-linear"))
    build_trainer(model).train()
    adapted = predict_point(model)
    assert (adapted - initial).abs().max() > 1e-2
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    torch.testing.assert_close(
        predict_point(AutoModel.from_pretrained(tmp_path / "merged")), adapted, rtol=0, atol=1e-3
    )


def test_evaluation_scores_the_stack_on_the_history_that_its_members_read(stack, build_trainer):
    stack.config.loss = "mae"
    output, expected = build_trainer(stack).predict(SERIES), predict_point(stack)
    np.testing.assert_allclose(output.predictions[0], expected, atol=1e-5)
    scale = PAST[:, -stack.config.context_length :].std(1, correction=0, keepdim=True)
    assert output.metrics["test_loss"] == pytest.approx(((expected - FUTURE).abs() / scale).mean().item(), rel=1e-4)


def test_the_base_model_trains_on_whole_series_if_it_has_a_horizon(build_trainer):
    with pytest.raises(InputError, match="prediction_length"):
        build_trainer(AutoModel.from_pretrained(get_checkpoint_path("base"))).train()
    model = AutoModel.from_pretrained(get_checkpoint_path("base"), prediction_length=HORIZON, context_length=64)
    initial = predict_point(model)
    build_trainer(model).train()
    assert initial.shape == FUTURE.shape and (predict_point(model) - initial).abs().max() > 1e-2


def test_the_base_model_treats_masked_values_as_missing():
    model = AutoModel.from_pretrained(get_checkpoint_path("base"))
    masks = {"past_observed_mask": PAST.median() < PAST, "future_observed_mask": FUTURE.median() < FUTURE}
    past, future = (values.where(mask, torch.nan) for values, mask in zip((PAST, FUTURE), masks.values(), strict=True))
    torch.testing.assert_close(
        dict(model(PAST, future_values=FUTURE, **masks)), dict(model(past, future_values=future))
    )
