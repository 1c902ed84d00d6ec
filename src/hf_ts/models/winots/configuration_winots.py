"""The configs of WinoTS's encoder, forecaster and classifier. Equation and table numbers are the paper's."""

import dataclasses
from copy import deepcopy
from typing import Any

import pywt
from transformers import PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec

from hf_ts.backbones import BACKBONES, BackboneConfig
from hf_ts.errors import InputError, format_option
from hf_ts.models.configuration import MAX_CONTEXT, TimeSeriesConfig
from hf_ts.models.configuration_forecast import ForecastConfig
from hf_ts.validation import check_choice, check_range

WAVELET_POOL = ("sym4", "sym6", "sym8", "db4", "db6", "coif2")
DEFAULT_BACKBONE = {"name": "timemixer", "patch_length": 16, "width": 32, "ffn_width": 64, "depth": 2}
# Table A2, where it differs from the defaults.
PAPER_BACKBONE = {"name": "timemixer", "patch_length": 1, "width": 128, "ffn_width": 256, "depth": 4, "dropout": 0.1}
PAPER_HEAD = {"projection_width": 2048, "bottleneck_width": 256, "num_prototypes": 1024}


class WinoTSConfig(TimeSeriesConfig):
    """An encoder and its pre-training. The config of each task model adds the fields of its head to these.

    Args:
        backbone: The network that is pre-trained. The default is a small TimeMixer over patches (our choice).
        normalize_windows: Standardize each window before the backbone, as the authors do. Without it the encoder
            also sees a window's level and amplitude, and its input must be standardized already.
        objective: `distillation` (Eq. 14), `distillation_mae` (Eq. 43), or Table 6's `mae`, `ntp` and `jepa`.
        augmentation: `wavelet` (Eq. 7 and 9); `zero_out`, whose hard view drops the finest band (Appendix H.4); or
            Table 5's `jitter`, `jitter_crop` and `gaussian_crop`.
        wavelets: The pool of bases, by their names in PyWavelets (Table A1).
        basis_sampling: A basis for each view (`independent`, Eq. 11), one for all the views of a window (`shared`),
            or always the pool's first (`fixed`).
        wavelet_transform: `dwt`, or the shift-invariant `swt` and `modwt` (Table A12), which cost more.
        wavelet_depth: Levels of detail (J). More levels perturb lower frequencies. It is lowered where Eq. 36 demands.
        shrinkage_ratio: Soft threshold of the easy view, as a fraction of each band's largest magnitude (rho, Eq. 8).
            At 0 the window is unchanged; from 1 up only the approximation remains.
        noise_range: Bounds of the hard view's noise scale, in standard deviations of the series (Eq. 10).
        num_easy_views, num_hard_views: Q and V. Each view that some pair uses costs a pass of the encoder.
        pairing: `cross_view` matches the teacher's easy views with the student's other views (Eq. 14). `same_view`
            adds each easy view's match with itself, and `symmetric` shows the teacher the hard views too (Table A16).
        projection_width, bottleneck_width, num_prototypes: Sizes of the projection head, which only pre-training
            uses. The paper's 2048, 256 and 1024 would cost several times as much as the default backbone.
        student_temperature: Softens the student's distribution (Eq. 2). The teacher's is a schedule of the trainer.
        center_momentum: Decay of the moving average that centers the teacher's logits (Eq. 17).
        distillation_weight: Weight of distillation in `distillation_mae` (phi, Eq. 43).
        block_length, mask_probability: `mae` and `jepa` mask blocks of this many steps with this probability, as the
            authors do. `ntp` predicts one block.
        encoder_is_trained: False if a task model needed no network and left its encoder at the random
            initialization. `WinoTSModel` and `init` refuse such a checkpoint.
    """

    model_type = "winots"
    sub_configs_defaults = {"backbone": SubConfigSpec(config_class=BackboneConfig, optional=True)}

    context_length: int = 336
    backbone: Any = None
    normalize_windows: bool = True

    objective: str = "distillation"
    augmentation: str = "wavelet"
    wavelets: list[str] = dataclasses.field(default_factory=lambda: list(WAVELET_POOL))
    basis_sampling: str = "independent"
    wavelet_transform: str = "dwt"
    wavelet_depth: int = 3
    shrinkage_ratio: float = 0.6
    noise_range: list[float] = dataclasses.field(default_factory=lambda: [0.2, 0.5])
    num_easy_views: int = 1
    num_hard_views: int = 1
    pairing: str = "cross_view"
    projection_width: int = 256
    bottleneck_width: int = 64
    num_prototypes: int = 256
    student_temperature: float = 0.1
    center_momentum: float = 0.9
    distillation_weight: float = 0.6
    block_length: int = 8
    mask_probability: float = 0.4
    encoder_is_trained: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        if not isinstance(self.backbone, BackboneConfig):
            self.backbone = BackboneConfig(**DEFAULT_BACKBONE | (self.backbone or {}))
        super().__post_init__(**kwargs)
        check_choice("backbone.name", self.backbone.name, BACKBONES)
        if self.backbone.width % self.backbone.num_heads:
            raise InputError(f"`backbone.num_heads` must divide `backbone.width`, which is {self.backbone.width}.")
        check_choice("objective", self.objective, ("distillation", "distillation_mae", "mae", "ntp", "jepa"))
        for name in ("projection_width", "bottleneck_width", "num_prototypes"):
            check_range(name, getattr(self, name), 2, 65536)
        check_range("center_momentum", self.center_momentum, 0.0, 1.0)
        check_range("distillation_weight", self.distillation_weight, 0.0, 1.0)
        check_range("student_temperature", self.student_temperature, 0.001, 10.0)
        check_range("mask_probability", self.mask_probability, 0.01, 0.99)
        check_range("block_length", self.block_length, 1, MAX_CONTEXT)
        self._check_views()

    def _check_views(self) -> None:
        check_choice(
            "augmentation", self.augmentation, ("wavelet", "zero_out", "jitter", "jitter_crop", "gaussian_crop")
        )
        check_choice("basis_sampling", self.basis_sampling, ("independent", "shared", "fixed"))
        check_choice("wavelet_transform", self.wavelet_transform, ("dwt", "swt", "modwt"))
        check_choice("pairing", self.pairing, ("cross_view", "same_view", "symmetric"))
        check_range("wavelet_depth", self.wavelet_depth, 1, 13)
        check_range("shrinkage_ratio", self.shrinkage_ratio, 0.0, 100.0)
        check_range("num_easy_views", self.num_easy_views, 1, 64)
        check_range("num_hard_views", self.num_hard_views, 0, 64)
        if not self.view_pairs:
            raise InputError(
                f"One easy view and no hard view form no pair. Increase {format_option('num_hard_views')}."
            )
        orthogonal = [name for family in ("haar", "db", "sym", "coif") for name in pywt.wavelist(family)]
        if not self.wavelets or not isinstance(self.wavelets, list) or any(w not in orthogonal for w in self.wavelets):
            raise InputError(
                f"`wavelets` is {self.wavelets!r}, but it must list wavelets of the haar, db, sym or coif families, "
                'such as ["db4", "sym8"].'
            )
        match self.noise_range:
            case [int() | float() as minimum, int() | float() as maximum] if 0 <= minimum <= maximum:
                pass
            case _:
                raise InputError(f"`noise_range` is {self.noise_range!r}, but it must be two scales, as in [0.2, 0.5].")

    @property
    def view_pairs(self) -> list[tuple[int, int]]:
        """The (teacher, student) views that the loss matches (Eq. 12 and 13). Easy views are numbered first."""
        views = range(self.num_easy_views + self.num_hard_views)
        targets = views if self.pairing == "symmetric" else range(self.num_easy_views)
        return [(target, view) for target in targets for view in views if view != target or self.pairing == "same_view"]

    def to_encoder_config(self) -> WinoTSConfig:
        """Return a config with only the fields of the encoder and its pre-training."""
        names = {field.name for field in dataclasses.fields(WinoTSConfig)}
        names -= {field.name for field in dataclasses.fields(PreTrainedConfig)}
        return WinoTSConfig(**{name: deepcopy(getattr(self, name)) for name in names})


class WinoTSForecastConfig(WinoTSConfig, ForecastConfig):
    """The forecaster's config. It has the fields of `WinoTSConfig` and `ForecastConfig`, and these.

    Args:
        head_dropout: Dropout before the forecasting head (Appendix D.2 has 0 or 0.1).
        linear_probe: Freeze the encoder and train only the head (WinoTS-LP).
    """

    model_type = "winots_forecast"

    head_dropout: float = 0.1
    linear_probe: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        check_range("head_dropout", self.head_dropout, 0.0, 1.0)


class WinoTSClassificationConfig(WinoTSConfig):
    """The classifier's config. It has the fields of `WinoTSConfig`, and these.

    Args:
        num_channels: Channels of a case. The encoder takes any number, but the head does not.
        use_anchor: Add the logits of a `RocketClassifier` to the network's (our choice).
        num_kernels: Random convolutions of the `RocketClassifier`. More are slower and slightly more accurate.
        use_differences: Apply half of the kernels to the first difference of each case.
        num_segments: Segments of a case that are pooled separately, in addition to the whole case (our choice).
        mixer_width: Width of the two layers that mix the channels' tokens before pooling (our choice). At 0 the head
            is linear, as in Appendix D.4.
        distortion: Scale of the random time warp and gain applied to training cases (our choice). 0
            disables them. More helps when there are few cases and they are not aligned in time.
        label_smoothing: Fraction of each training label that is distributed over all labels (our choice).
        head_dropout: Dropout before the output layer.
        linear_probe: Freeze the encoder and train only the head.
        numeric_labels: Whether the names in `id2label` are JSON numbers, which `Classifier` then returns as numbers.
    """

    model_type = "winots_classification"

    num_channels: int = 1
    use_anchor: bool = True
    num_kernels: int = 2048
    use_differences: bool = True
    num_segments: int = 3
    mixer_width: int = 128
    distortion: float = 0.3
    label_smoothing: float = 0.1
    head_dropout: float = 0.1
    linear_probe: bool = False
    numeric_labels: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        check_range("num_channels", self.num_channels, 1, 100_000)
        check_range("num_kernels", self.num_kernels, 16, 65536)
        check_range("num_segments", self.num_segments, 0, 16)
        check_range("mixer_width", self.mixer_width, 0, 4096)
        check_range("distortion", self.distortion, 0.0, 2.0)
        check_range("label_smoothing", self.label_smoothing, 0.0, 1.0)
        check_range("head_dropout", self.head_dropout, 0.0, 1.0)
