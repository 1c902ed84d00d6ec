"""Extension from outside the package, and the standard keywords of models."""

import pytest
import torch
from tiny_models import (
    CONTEXT,
    LENGTHS,
    assert_same_outputs,
    backbone_config,
    scramble,
    tiny_adaptive_scale,
    tiny_winots,
    windows,
)
from torch import nn
from transformers import AutoModel, AutoModelForTimeSeriesPrediction, PreTrainedConfig

import hf_ts
from hf_ts import ForecastNetwork, InputError, NetworkOutput
from hf_ts.backbones import BACKBONES
from hf_ts.models import registry
from hf_ts.models.configuration_forecast import ForecastConfig
from hf_ts.models.forecasting import ForecastModel


class GRUConfig(PreTrainedConfig):
    model_type = "test_gru"
    width: int = 16


class GRUNetwork(ForecastNetwork):
    def __init__(self, config, shape):
        super().__init__()
        self.feature_width, self.cost = config.width, shape.context_length * config.width
        self.gru = nn.GRU(1, config.width, batch_first=True)
        self.head = nn.Linear(config.width, shape.prediction_length)

    def forward(self, inputs):
        series = inputs.values.mT.flatten(0, 1)[..., None]
        features = self.gru(series)[1][0].unflatten(0, (len(inputs.values), -1))
        return NetworkOutput(self.head(features).mT, features)


class ExternalConfig(ForecastConfig):
    model_type = "test_external"


class ExternalForPrediction(ForecastModel):
    config_class = ExternalConfig

    def __init__(self, config):
        super().__init__(config, backbone_config())


def test_a_registered_network_survives_save_and_load_and_an_unregistered_one_is_named(tmp_path):
    with pytest.raises(InputError, match="test_gru"):
        tiny_adaptive_scale(GRUConfig(width=4))
    hf_ts.register_forecast_network(GRUConfig, GRUNetwork)
    model = tiny_adaptive_scale(GRUConfig(width=4))
    model.save_pretrained(tmp_path)
    assert_same_outputs(model, AutoModel.from_pretrained(tmp_path))
    path = tmp_path / "config.json"
    path.write_text(path.read_text().replace("test_gru", "unregistered"))
    for loader in (AutoModel, type(model)):
        with pytest.raises(InputError, match=r"'unregistered'.*register_forecast_network"):
            loader.from_pretrained(tmp_path)


def test_one_registration_makes_the_auto_classes_open_a_method(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_METHODS", dict(registry.get_methods()))
    model = scramble(ExternalForPrediction(ExternalConfig(**LENGTHS)))
    with pytest.raises(InputError, match="register_method"):
        model.save_pretrained(tmp_path)
    registry.register_method("external", ExternalForPrediction)
    model.save_pretrained(tmp_path)
    assert registry.get_methods()["external"].forecaster_class is ExternalForPrediction
    assert (tmp_path / "hf_ts_classes.py").read_text().startswith(f"from {__name__} import ExternalConfig")
    for loader in (AutoModel, AutoModelForTimeSeriesPrediction):
        assert_same_outputs(model, loader.from_pretrained(tmp_path))


@pytest.mark.parametrize("name", BACKBONES)
def test_hidden_states_are_the_input_of_each_block_and_then_the_tokens(name):
    model = tiny_winots("WinoTSModel", backbone=backbone_config(name))
    output = model(windows(), output_hidden_states=True)
    assert len(output.hidden_states) == 2 and output.hidden_states[-1] is output.last_hidden_state
    assert "hidden_states" not in model(windows())


def test_standard_loading_keywords_leave_the_outputs_unchanged(tmp_path):
    model = tiny_adaptive_scale(backbone_config())
    model.save_pretrained(tmp_path)
    keywords = {"weights_only": True, "low_cpu_mem_usage": True, "ignore_mismatched_sizes": True, "device_map": "cpu"}
    keywords |= {"token": False, "local_files_only": True, "cache_dir": tmp_path, "attn_implementation": "sdpa"}
    for loader in (AutoModel, type(model)):
        loaded = loader.from_pretrained(tmp_path, output_hidden_states=True, dtype=torch.bfloat16, **keywords)
        assert_same_outputs(model, loaded.to(torch.bfloat16))
        output = loaded(windows(length=CONTEXT).bfloat16())
        assert output.prediction_outputs.isfinite().all() and output.hidden_states[-1].shape == (3, 2, 1, 8)
