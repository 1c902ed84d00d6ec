"""SCALER's config. Sections, equations and tables are those of its paper."""

from itertools import pairwise
from typing import Any

from transformers.configuration_utils import SubConfigSpec

from hf_ts.backbones import BackboneConfig
from hf_ts.errors import InputError
from hf_ts.models.configuration import MAX_CONTEXT
from hf_ts.models.configuration_forecast import ForecastConfig
from hf_ts.validation import check_choice, check_range

GPT2 = "openai-community/gpt2"
MAX_STEPS = 16
LLM_DTYPES = ("float32", "bfloat16", "float16")


class ScalerConfig(ForecastConfig):
    """SCALER. It has the fields of `ForecastConfig`, and these.

    Args:
        patch_length: Steps in a token (l in Eq. 1; the paper has 12). Doubling it about halves the LLM's work.
        scales: Length of each refinement step's block as a fraction of the horizon, rising to 1
            (Table 9).
        downscaling: How targets are shortened: `linear` interpolates as in Eq. 5, and `area` averages, which does not
            alias (our choice).
        use_shortcuts: Add a linear embedding of the patch to each token, and Stage I's shape to each decoded block,
            so that refinement starts from that shape (our choice). Without them training takes far longer.
        inference_steps: Stop a forecast after this many refinement steps, to save time; 0 is Stage I alone, and None
            is all of them.
        use_shape: Whether there is a Stage I (Table 4).
        shape_config: Stage I's backbone (F in Eq. 7).
        shape_scale: Length of Stage I's forecast as a fraction of the horizon; None is the first of `scales`, and 1
            is the full resolution of Table 4.
        num_prototypes: Rows of P in Eq. 2.
        project_prototypes: Compute P from the word embeddings as in Eq. 2, which takes a weight for each word and
            prototype. Otherwise P itself is learned, starting from word embeddings (our choice).
        encoder_width, encoder_heads: Size and heads of the cross-attention in Eq. 3 (the paper gives neither).
        refiner: G in Eq. 15: `llm`; `patchtst` or `itransformer` (Table 12); or `none`, which leaves each block to a
            linear layer and so measures what the LLM adds.
        refiner_width, refiner_depth: Size of a token and number of layers, where the refiner is not an LLM.
        llm: Hub id or directory of a decoder. One from the Hub is saved by reference, and a local one in full.
        llm_revision: Its branch, tag or commit. A checkpoint records the commit.
        llm_config: Fields of a decoder's config, to build one with random weights instead of reading `llm`. A
            checkpoint that stores its LLM records them.
        llm_pretrained: False takes the architecture of `llm` with random weights, to measure what pre-training adds.
        llm_layers: Maximum number of layers, from the first; None keeps all. Time is about proportional to it.
        llm_dtype: `float32`, or `bfloat16` or `float16` for half the memory.
        tuning: What is trained in the LLM (Table 4): `none`, a `prompt`, `lora` adapters, or the `full` model.
        prompt_length, lora_rank: Sizes of the soft prompt and of the adapters.
        lora_target_modules: Names of the LLM's layers that get adapters. None is PEFT's choice for the architecture,
            or every linear layer if it has none. A checkpoint records the names.
        description: Text that the LLM reads before the history (Table 4).
        description_ids: Its tokens, which a checkpoint records so that loading needs no tokenizer.
        num_candidates: Refine this many candidates and let a reward model choose one (Table 4); 1 has none.
        shape_loss_weight, refine_loss_weight, forecast_loss_weight: 1, lambda and beta in Eq. 20. The first two
            losses are squared errors if `loss` is `mse`, as in the paper, and absolute errors otherwise.
        refined_per_batch: In training, refine only this many series of a batch and stop the rest after Stage I, which
            thus trains on more data in the same time (our choice). None refines all.
    """

    model_type = "scaler"
    sub_configs_defaults = {
        "shape_config": SubConfigSpec(BackboneConfig, init_kwargs={"name": "mlp", "width": 256, "ffn_width": 256})
    }

    context_length: int = 672
    prediction_length: int = 96
    patch_length: int = 12
    scales: list[float] | None = None
    downscaling: str = "area"
    use_shortcuts: bool = True
    inference_steps: int | None = None

    use_shape: bool = True
    shape_config: Any = None
    shape_scale: float | None = None

    num_prototypes: int = 100
    project_prototypes: bool = False
    encoder_width: int = 64
    encoder_heads: int = 2

    refiner: str = "llm"
    refiner_width: int = 128
    refiner_depth: int = 2
    llm: str | None = GPT2
    llm_revision: str | None = None
    llm_config: dict[str, Any] | None = None
    llm_pretrained: bool = True
    llm_layers: int | None = None
    llm_dtype: str = "float32"
    tuning: str = "none"
    prompt_length: int = 8
    lora_rank: int = 8
    lora_target_modules: list[str] | None = None
    description: str | None = None
    description_ids: list[int] | None = None
    num_candidates: int = 1

    shape_loss_weight: float = 1.0
    refine_loss_weight: float = 1.0
    forecast_loss_weight: float = 1.0
    refined_per_batch: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        self.scales = [0.125, 0.25, 0.5, 1.0] if self.scales is None else self.scales
        if hasattr(self.llm_config, "to_dict"):
            self.llm_config = self.llm_config.to_dict()  # type: ignore[union-attr]
        self.llm = None if self.llm is None else str(self.llm)
        self._check_ranges()
        self._check_scales()
        self._check_combinations()

    @property
    def num_steps(self) -> int:
        """Refinement steps of a forecast. Checked on use, as users change `inference_steps` on a loaded model."""
        steps = len(self.scales or ())
        if self.inference_steps is None:
            return steps
        check_range("inference_steps", self.inference_steps, 0 if self.use_shape else 1, steps)
        return self.inference_steps

    def _check_ranges(self) -> None:
        check_choice("downscaling", self.downscaling, ("area", "linear"))
        check_choice("refiner", self.refiner, ("llm", "patchtst", "itransformer", "none"))
        check_choice("llm_dtype", self.llm_dtype, LLM_DTYPES)
        check_choice("tuning", self.tuning, ("none", "prompt", "lora", "full"))
        sizes = ["patch_length", "num_prototypes", "encoder_width", "encoder_heads", "refiner_width", "refiner_depth"]
        sizes += ["prompt_length", "lora_rank"]
        sizes += [name for name in ("llm_layers", "refined_per_batch") if getattr(self, name) is not None]
        for name in sizes:
            check_range(name, getattr(self, name), 1, MAX_CONTEXT)
        check_range("num_candidates", self.num_candidates, 1, 64)
        for name in ("shape_loss_weight", "refine_loss_weight", "forecast_loss_weight"):
            check_range(name, getattr(self, name), 0.0, 1000.0)
        if self.shape_scale is not None:
            check_range("shape_scale", self.shape_scale, 0.001, 1.0)

    def _check_scales(self) -> None:
        scales = self.scales if isinstance(self.scales, list | tuple) else []
        is_numeric = 0 < len(scales) <= MAX_STEPS and all(isinstance(scale, int | float) for scale in scales)
        if not is_numeric or scales[-1] != 1 or not all(low < high for low, high in pairwise([0, *scales])):
            raise InputError(
                f"`scales` is {self.scales!r}, but it must be up to {MAX_STEPS} horizon fractions that rise to 1, "
                "such as [0.125, 0.25, 0.5, 1]."
            )
        _ = self.num_steps

    def _check_combinations(self) -> None:
        if self.encoder_width % self.encoder_heads:
            raise InputError(f"`encoder_heads` is {self.encoder_heads}, but it must divide {self.encoder_width}.")
        if self.refiner != "llm" and (self.tuning != "none" or self.description or self.project_prototypes):
            raise InputError(
                f"`tuning`, `description` and `project_prototypes` need an LLM, but `refiner` is {self.refiner!r}. "
                "Unset them, or use `refiner=llm`."
            )
        for name, expected in {"llm_config": dict, "description": str, "description_ids": list}.items():
            if not isinstance(value := getattr(self, name), expected | None):
                raise InputError(f"`{name}` is {value!r}, but it must be a {expected.__name__}.")
        if self.refiner == "llm" and not (self.llm or self.llm_config):
            raise InputError(f"`llm` is empty. Pass the Hub id or directory of a decoder, such as {GPT2}.")
