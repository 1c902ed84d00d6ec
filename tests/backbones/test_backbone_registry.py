"""A backbone that is defined outside the package works in every method."""

import numpy as np
import pandas as pd
import pytest
from torch import nn

from hf_ts import Backbone, BackboneConfig, Forecaster, InputError, register_backbone
from hf_ts.backbones import BACKBONES, build_backbone

TABLE = pd.DataFrame({"step": np.arange(120), "y": 5 + np.sin(np.arange(120) / 2)})


class LinearBackbone(Backbone):
    num_tokens = 1

    def __init__(self, config, context_length):
        super().__init__(config, context_length)
        self.projection = nn.Linear(context_length, config.width)

    def forward(self, values, observed_mask):
        return self.projection(values.mT)[:, :, None]


@pytest.fixture(autouse=True)
def register_linear_backbone():
    register_backbone("linear", LinearBackbone)
    yield
    BACKBONES.pop("linear", None)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("adaptive-scale", {"forecaster_config.name": "linear"}),
        ("scaler", {"shape_config.name": "linear", "refiner": "none", "refiner_width": 8}),
        ("winots", {"backbone.name": "linear"}),
    ],
)
def test_registered_backbone_trains_and_its_checkpoint_requires_the_registration(method, settings, tmp_path):
    forecaster = Forecaster(4, method, max_steps=2, context_length=16, **settings).fit(TABLE)
    assert any(isinstance(module, LinearBackbone) for module in forecaster.model.modules())
    forecaster.save_pretrained(tmp_path / "model")
    reloaded = Forecaster.from_pretrained(tmp_path / "model")
    pd.testing.assert_frame_equal(reloaded.predict_df(TABLE), forecaster.predict_df(TABLE), check_exact=True)
    del BACKBONES["linear"]
    with pytest.raises(InputError, match="'linear'"):
        Forecaster.from_pretrained(tmp_path / "model")


def test_name_is_replaced_only_with_exist_ok():
    class OtherBackbone(LinearBackbone):
        pass

    for name in ("linear", "mlp"):
        with pytest.raises(InputError, match="already registered"):
            register_backbone(name, OtherBackbone)
    register_backbone("linear", OtherBackbone, exist_ok=True)
    assert type(build_backbone(BackboneConfig(name="linear"), 8)) is OtherBackbone


def test_class_without_the_backbone_interface_is_rejected():
    with pytest.raises(InputError, match="subclass of `Backbone`"):
        register_backbone("other", nn.Linear)
