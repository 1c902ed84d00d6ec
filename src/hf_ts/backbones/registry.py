"""The registry that maps `BackboneConfig.name` to a class."""

from pkgutil import resolve_name

from hf_ts.backbones.base import Backbone
from hf_ts.backbones.configuration import BackboneConfig
from hf_ts.errors import InputError

# Each name's class, or its import path. The built-in classes are imported on first use.
BACKBONES: dict[str, type[Backbone] | str] = {
    "autoformer": "hf_ts.backbones.autoformer:Autoformer",
    "curve_transformer": "hf_ts.backbones.curve_transformer:CurveTransformer",
    "informer": "hf_ts.backbones.informer:Informer",
    "itransformer": "hf_ts.backbones.itransformer:InvertedTransformer",
    "mlp": "hf_ts.backbones.mlp:ResidualMLP",
    "patchtst": "hf_ts.backbones.patchtst:PatchTST",
    "performer": "hf_ts.backbones.performer:Performer",
    "tcn": "hf_ts.backbones.tcn:DilatedTCN",
    "timemixer": "hf_ts.backbones.timemixer:TimeMixer",
    "transformer": "hf_ts.backbones.transformer:Transformer",
}


def register_backbone(name: str, backbone_class: type[Backbone], *, exist_ok: bool = False) -> None:
    """Make `BackboneConfig(name=name)` build `backbone_class` in every method.

    A checkpoint stores only `name`, so a process must register the class before it loads that checkpoint.

    Args:
        name: The value of `BackboneConfig.name`.
        backbone_class: A subclass of `Backbone` whose constructor takes `(config, context_length)`.
        exist_ok: Replace a class that is already registered as `name`.
    """
    if not (isinstance(backbone_class, type) and issubclass(backbone_class, Backbone)):
        raise InputError(f"`backbone_class` is {backbone_class!r}, but it must be a subclass of `Backbone`.")
    if BACKBONES.get(name, backbone_class) is not backbone_class and not exist_ok:
        raise InputError(f"The backbone {name!r} is already registered. Use another `name`, or pass `exist_ok=True`.")
    BACKBONES[name] = backbone_class


def build_backbone(config: BackboneConfig, context_length: int) -> Backbone:
    """Return a new backbone of the class that `config.name` names, for windows of `context_length` steps."""
    if config.name not in BACKBONES:
        raise InputError(
            f"There is no backbone {config.name!r}. Choose one of: {', '.join(BACKBONES)}; "
            "or call `hf_ts.register_backbone` first."
        )
    entry = BACKBONES[config.name]
    backbone_class = resolve_name(entry) if isinstance(entry, str) else entry
    return backbone_class(config, context_length)
