"""Networks that map a window to tokens. Every method accepts any backbone in the registry."""

from hf_ts.backbones.base import Backbone
from hf_ts.backbones.configuration import BackboneConfig
from hf_ts.backbones.registry import BACKBONES, build_backbone, register_backbone

__all__ = ["BACKBONES", "Backbone", "BackboneConfig", "build_backbone", "register_backbone"]
