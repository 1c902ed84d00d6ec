"""The registry of methods: which config and model classes each one has, and which of them the Auto classes open."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from transformers import AutoConfig, AutoModel, AutoModelForTimeSeriesPrediction, PreTrainedConfig

from hf_ts.errors import InputError
from hf_ts.models.forecast_networks import ForecastNetwork, NetworkShape, build_forecast_network


@dataclass(frozen=True)
class Method:
    """A registered method. The attributes are the arguments of `register_method`."""

    name: str
    model_classes: tuple[Any, ...]
    encoder_class: Any = None
    paper: str | None = None

    @property
    def forecaster_class(self) -> Any:
        """The model class whose name ends in `ForPrediction`, or None."""
        return next((each for each in self.model_classes if each.__name__.endswith("ForPrediction")), None)

    def get_model_classes(self, config_class: type) -> list[Any]:
        """Return the model classes whose `config_class` is the given one."""
        return [each for each in self.model_classes if each.config_class is config_class]

    def has_encoder(self, config_class: type) -> bool:
        """Return whether `encoder_class` opens checkpoints with this config class."""
        return self.encoder_class is not None and issubclass(config_class, self.encoder_class.config_class)

    def get_auto_classes(self, config_class: type) -> dict[Any, Any]:
        """Return the model class with which each Auto class opens a checkpoint that has this config class."""
        model_classes, has_encoder = self.get_model_classes(config_class), self.has_encoder(config_class)
        classes = {AutoModel: self.encoder_class if has_encoder else model_classes[0]}
        if self.forecaster_class is not None and (has_encoder or self.forecaster_class in model_classes):
            classes[AutoModelForTimeSeriesPrediction] = self.forecaster_class
        return classes


_METHODS: dict[str, Method] = {}


def register_method(name: str, *model_classes: Any, encoder_class: Any = None, paper: str | None = None) -> None:
    """Register a method's model classes and their configs, here and with the Auto classes of transformers.

    Args:
        name: The value of `method` that selects it. A second call with the same name adds classes.
        model_classes: Subclasses of `TimeSeriesModel`. The one named `...ForPrediction` is the method's forecaster.
        encoder_class: The model that `AutoModel` opens for every config derived from `encoder_class.config_class`, and
            on which the other classes put a new head. Without it `AutoModel` opens the first class with the config.
        paper: The title that model cards cite.
    """
    previous = _METHODS.get(name, Method(name, ()))
    method = _METHODS[name] = Method(
        name,
        tuple(dict.fromkeys((*previous.model_classes, *model_classes))),
        encoder_class or previous.encoder_class,
        paper or previous.paper,
    )
    for config_class in {each.config_class for each in method.model_classes}:
        AutoConfig.register(config_class.model_type, config_class)
        for auto_class, model_class in method.get_auto_classes(config_class).items():
            # The Auto classes accept a tuple of candidates, which may have another `config_class`.
            is_own_config = model_class.config_class is config_class
            auto_class.register(config_class, model_class if is_own_config else (model_class,))


def register_forecast_network(config_class: Any, network_class: Callable[[Any, NetworkShape], ForecastNetwork]) -> None:
    """Make a config usable as the `forecaster_config` of adaptive scaling. Loading such a model needs it too.

    Args:
        config_class: A subclass of `PreTrainedConfig` with its own `model_type`, or a config class of transformers.
        network_class: A subclass of `ForecastNetwork` whose constructor takes the config and a `NetworkShape`.
    """
    is_config_class = isinstance(config_class, type) and issubclass(config_class, PreTrainedConfig)
    if not (is_config_class and config_class.model_type):
        raise InputError(
            f"`config_class` is {config_class!r}, but it must be a `PreTrainedConfig` with a `model_type`."
        )
    if not config_class.__module__.startswith("transformers."):
        AutoConfig.register(config_class.model_type, config_class)
    build_forecast_network.register(config_class, network_class)


def get_methods() -> Mapping[str, Method]:
    """Return the registered methods by name."""
    return MappingProxyType(_METHODS)


def get_method(config: PreTrainedConfig) -> Method:
    """Return the method that `config` belongs to, or raise `InputError`."""
    for method in _METHODS.values():
        if method.get_model_classes(type(config)):
            return method
    raise InputError(f"No method is registered for {type(config).__name__}. Call `register_method` first.")


def get_model_class(config: PreTrainedConfig) -> Any:
    """Return the class that saved a checkpoint with `config`: the one in `architectures`, or else the first."""
    classes = get_method(config).get_model_classes(type(config))
    return next((each for each in classes if config.architectures == [each.__name__]), classes[0])


def get_registered_classes() -> dict[str, Any]:
    """Return every registered model class and config class by its name."""
    model_classes = [each for method in _METHODS.values() for each in method.model_classes]
    return {each.__name__: each for model_class in model_classes for each in (model_class.config_class, model_class)}
