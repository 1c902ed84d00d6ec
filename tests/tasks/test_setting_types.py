"""A setting must have the type of its field, and an effect."""

import pytest

from hf_ts import Forecaster, InputError, ScalerConfig
from hf_ts.tasks.settings import build_config


def test_a_list_of_floats_may_hold_integers():
    assert build_config(ScalerConfig, {}, {"scales": [0.375, 0.75, 1]}).scales == [0.375, 0.75, 1]
    with pytest.raises(InputError, match=r"must be list\[float\] \| None"):
        build_config(ScalerConfig, {}, {"scales": [0.5, "1"]})


def test_epochs_are_refused_because_a_fit_would_ignore_them():
    with pytest.raises(InputError, match="budget is `max_steps`"):
        Forecaster(3, num_train_epochs=2)
