"""Every path by which a config or a model is loaded migrates format 1 and refuses a newer format."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import CONFIG_MAPPING, AutoConfig, AutoModel, AutoModelForTimeSeriesPrediction, pipeline

from hf_ts import AdaptiveScaleConfig, AdaptiveScaleForPrediction, Forecaster, InputError
from hf_ts.models.configuration import TimeSeriesConfig, iterate_configs
from hf_ts.models.migration import FORMAT_VERSION, migrate_config

CHECKPOINTS = Path(__file__).parents[1] / "fixtures" / "format_1" / "checkpoints"
NESTED = CHECKPOINTS / "adaptive_scale_scaler"
LOADERS = {
    "AutoConfig": AutoConfig.from_pretrained,
    "config class": AdaptiveScaleConfig.from_pretrained,
    "from_json_file": lambda directory: AdaptiveScaleConfig.from_json_file(directory / "config.json"),
    "AutoModel": lambda directory: AutoModel.from_pretrained(directory).config,
    "forecasting Auto class": lambda directory: AutoModelForTimeSeriesPrediction.from_pretrained(directory).config,
    "model class": lambda directory: AdaptiveScaleForPrediction.from_pretrained(directory).config,
    "given config": lambda directory: (
        AdaptiveScaleForPrediction.from_pretrained(directory, config=AutoConfig.from_pretrained(NESTED)).config
    ),
    "task class": lambda directory: Forecaster.from_pretrained(directory).model.config,
    "pipeline": lambda directory: pipeline("time-series-forecasting", model=str(directory)).model.config,
}


def copy_with_edit(tmp_path, edit):
    directory = shutil.copytree(NESTED, tmp_path / "copy")
    edit(fields := json.loads((directory / "config.json").read_text()))
    (directory / "config.json").write_text(json.dumps(fields))
    return directory


@pytest.mark.parametrize("name", LOADERS)
def test_each_loader_migrates_nested_configs_and_refuses_a_newer_format(name, tmp_path):
    config = LOADERS[name](NESTED)
    assert (config.format_version, config.forecaster_config.format_version) == (FORMAT_VERSION, FORMAT_VERSION)
    directory = copy_with_edit(tmp_path, lambda fields: fields.update(format_version=FORMAT_VERSION + 1))
    with pytest.raises(InputError, match="Upgrade hf_ts"):
        LOADERS[name](directory)


@pytest.mark.parametrize("directory", sorted(CHECKPOINTS.iterdir()), ids=lambda directory: directory.name)
def test_a_migrated_config_has_only_declared_fields_and_is_not_migrated_twice(directory):
    config = AutoConfig.from_pretrained(directory)
    for nested in iterate_configs(config):
        if isinstance(nested, TimeSeriesConfig):
            declared = vars(CONFIG_MAPPING[nested.model_type]()).keys() | {"auto_map", "model_type", "use_cache"}
            assert not vars(nested).keys() - declared
    assert migrate_config(config.to_dict()) == config.to_dict()


def test_category_levels_of_format_1_are_not_saved_again_as_text(tmp_path):
    directory = CHECKPOINTS / "forecaster_covariates"
    covariates = json.loads((directory / "config.json").read_text())["covariates"]
    levels = [level for covariate in covariates for level in covariate.get("levels") or () if level.isalpha()]
    AutoModel.from_pretrained(directory).save_pretrained(tmp_path)
    assert levels and not any(f'"{level}"' in (tmp_path / "config.json").read_text() for level in levels)


def test_format_1_fields_are_refused_by_a_constructor():
    with pytest.raises(InputError, match="from_dict"):
        AdaptiveScaleConfig(**json.loads((NESTED / "config.json").read_text()))


@pytest.mark.parametrize(
    "change", [{"forecaster_config": None}, {"training_summary": [1]}, {"format_version": "1"}], ids=str
)
def test_a_damaged_format_1_config_is_an_input_error(change, tmp_path):
    with pytest.raises(InputError):
        AutoModel.from_pretrained(copy_with_edit(tmp_path, lambda fields: fields.update(change)))
