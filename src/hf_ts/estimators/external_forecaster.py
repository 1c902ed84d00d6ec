"""A Chronos-2 model from the Hub as a member of the stack. A checkpoint stores its id and commit, not its weights."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from torch import nn

from hf_ts.data.standardising import standardize_tensor
from hf_ts.errors import InputError, format_option
from hf_ts.layers.history import LongHistory
from hf_ts.layers.quantiles import DECILES, QuantileForecast

_CONTEXT_LENGTH = 2048
_BATCH_SIZE = 64


def download_external_model(repo_id: str, revision: str | None, hub_options: Mapping[str, Any]) -> Path:
    """Return the directory of the repository's config and safetensors in the Hub cache. Its name is the commit."""
    if find_spec("chronos") is None:
        raise InputError(
            f"The model {repo_id!r} of {format_option('ensemble_with')} needs the package chronos-forecasting. "
            "Install it with `pip install 'hf_ts[ensemble]'`."
        )
    directory = Path(hf_hub_download(repo_id, "config.json", revision=revision, **hub_options)).parent
    hf_hub_download(repo_id, "model.safetensors", revision=directory.name, **hub_options)
    return directory


@lru_cache(maxsize=1)
def load_external_pipeline(directory: Path, device: torch.device) -> Any:
    """Return the `Chronos2Pipeline` of a downloaded model. No code of the repository is run."""
    from chronos.chronos2 import Chronos2Model, Chronos2Pipeline

    config, _ = Chronos2Model.config_class.get_config_dict(directory)
    if config.get("architectures") != [Chronos2Model.__name__]:
        raise InputError(
            f"{format_option('ensemble_with')} names a model of the architecture {config.get('architectures')}, "
            "but only Chronos-2 models, such as amazon/chronos-2, are supported."
        )
    # The explicit implementation prevents a config from naming an attention kernel to download.
    options = {"use_safetensors": True, "attn_implementation": "sdpa", "dtype": torch.float32}
    model, info = Chronos2Model.from_pretrained(directory, output_loading_info=True, **options)
    if info["missing_keys"]:
        raise InputError(f"The model of {format_option('ensemble_with')} lacks {len(info['missing_keys'])} weights.")
    return Chronos2Pipeline(model.to(device).eval())


class ExternalForecaster(nn.Module):
    """Forecasts each channel with the known covariates, zero-shot.

    Args:
        load_pipeline: Returns the `Chronos2Pipeline` on a device. It is not called before the first forecast.
    """

    context_length = _CONTEXT_LENGTH

    def __init__(
        self, load_pipeline: Callable[[torch.device], Any], prediction_length: int, point_is_median: bool
    ) -> None:
        super().__init__()
        self.load_pipeline, self.prediction_length = load_pipeline, prediction_length
        self.point_is_median = point_is_median

    def forward(self, history: LongHistory) -> QuantileForecast:
        horizon, values = self.prediction_length, history.values[..., -_CONTEXT_LENGTH:]
        pipeline, observed_mask = self.load_pipeline(values.device), ~values.isnan()
        # Chronos-2 works in float32, in which a small signal on a large offset would be lost.
        standardized, mean, std = standardize_tensor(values, observed_mask)
        standardized = standardized.float().where(observed_mask, torch.nan).cpu()
        starts = observed_mask.byte().argmax(-1).tolist()
        inputs = []
        for index, channels in enumerate(standardized):
            for channel, start in zip(channels, starts[index], strict=True):
                item: dict[str, Any] = {"target": channel[start:]}
                if history.covariates is not None:
                    rows = history.covariates[index, :, start - len(channel) - horizon :].float().cpu()
                    item["past_covariates"] = {str(key): row[:-horizon] for key, row in enumerate(rows)}
                    item["future_covariates"] = {str(key): row[-horizon:] for key, row in enumerate(rows)}
                inputs.append(item)
        quantiles, _ = pipeline.predict_quantiles(inputs, horizon, list(DECILES), batch_size=_BATCH_SIZE)
        deciles = torch.cat(quantiles).sort().values.to(mean.device).unflatten(0, values.shape[:2])
        deciles = mean[..., None] + std[..., None] * deciles
        return QuantileForecast.from_deciles(deciles[..., 4] if self.point_is_median else deciles.mean(-1), deciles)
