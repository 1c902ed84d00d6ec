"""Pre-training an encoder, from new weights or from a checkpoint."""

from hf_ts.data.series import SeriesSet
from hf_ts.errors import InputError
from hf_ts.models.report import TrainingReport
from hf_ts.models.winots import WinoTSConfig, WinoTSForPreTraining, WinoTSModel
from hf_ts.tasks.embedding.presets import CONTEXT_LENGTHS, MIN_CONTEXT
from hf_ts.tasks.pretraining import get_encoder_fields, load_encoder_fields, run_pretraining
from hf_ts.tasks.run_context import RunContext
from hf_ts.training.distillation import DistillationArguments

_OBJECTIVE_FIELDS = ("objective", "projection_width", "bottleneck_width", "num_prototypes", "block_length")


def fit_encoder(run_context: RunContext, series: SeriesSet) -> tuple[WinoTSForPreTraining, TrainingReport]:
    """Return the model pre-trained on `series`, and its report."""
    if series.lengths.max() < MIN_CONTEXT:
        raise InputError(f"The longest series has {series.lengths.max()} steps, but pre-training needs {MIN_CONTEXT}.")
    model = _build_model(run_context, series)
    pretraining = run_pretraining(run_context, model, series)
    return model, TrainingReport(
        components=["winots"],
        data={"series": len(series), "channels": series.num_channels, "rows": len(series.values)},
        pretraining=pretraining,
    )


def _build_model(run_context: RunContext, series: SeriesSet) -> WinoTSForPreTraining:
    """A pre-training checkpoint in `init` also provides its student and heads, unless a setting changes them."""
    context_length = run_context.settings.get("context_length")
    if not isinstance(context_length, int):
        context_length = CONTEXT_LENGTHS[run_context.preset](series)
    defaults, source = get_encoder_fields(run_context.preset, context_length), None
    if run_context.init is not None:
        defaults |= load_encoder_fields(run_context)
        has_objective = run_context.load_init_config().architectures == [WinoTSForPreTraining.__name__]
        source = run_context.load_init(WinoTSForPreTraining if has_objective else WinoTSModel)
        defaults |= {name: getattr(source.config, name) for name in _OBJECTIVE_FIELDS if has_objective}
    model = WinoTSForPreTraining(run_context.begin_run(WinoTSConfig, defaults, {"": DistillationArguments}, series))
    if isinstance(source, WinoTSForPreTraining) and not run_context.settings.keys() & _OBJECTIVE_FIELDS:
        model.load_state_dict(source.state_dict())
    elif source is not None:
        model.load_encoder_weights(source.encoder)
    return model
