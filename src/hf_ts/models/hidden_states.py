"""The keyword `output_hidden_states`, for the `forward` of every model."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from torch import Tensor, nn

from hf_ts.backbones import Backbone


def accept_output_hidden_states(forward: Callable) -> Callable:
    """Give a model's `forward` the keyword `output_hidden_states`, whose default is the config's field.

    If it is true, the output gains `hidden_states`: for each backbone that ran, the input of each block in that
    backbone's own layout, and then its `(batch, channels, tokens, width)` tokens.
    """

    @wraps(forward)
    def forward_with_hidden_states(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_requested = kwargs.pop("output_hidden_states", None)
        if not (self.config.output_hidden_states if is_requested is None else is_requested):
            return forward(self, *args, **kwargs)
        with ExitStack() as stack:
            backbones = [module for module in self.modules() if isinstance(module, Backbone)]
            records = [stack.enter_context(_record_states(backbone)) for backbone in backbones]
            output = forward(self, *args, **kwargs)
        output["hidden_states"] = tuple(state for states in records for state in states)
        return output

    return forward_with_hidden_states


@contextmanager
def _record_states(backbone: Backbone) -> Iterator[list[Tensor]]:
    """Yield a list that holds the backbone's hidden states once the block has ended."""
    states: list[Tensor] = []
    outputs: list[Tensor] = []
    conditioned = backbone.encode_conditioned

    def record_input(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        state, *_ = *args, *kwargs.values()
        states.append(state[0] if isinstance(state, list) else state)  # Of TimeMixer's scales, the finest.

    def record_conditioned(*args: Tensor) -> Tensor:
        outputs.append(conditioned(*args))
        return outputs[-1]

    with ExitStack() as stack:
        # PatchTST's blocks are the `layers` of transformers' encoder.
        for block in getattr(backbone, "blocks", None) or getattr(getattr(backbone, "encoder", None), "layers", ()):
            stack.enter_context(block.register_forward_pre_hook(record_input, with_kwargs=True))
        stack.enter_context(backbone.register_forward_hook(lambda module, inputs, output: outputs.append(output)))
        vars(backbone)["encode_conditioned"] = record_conditioned  # It need not call `forward`, so no hook observes it.
        stack.callback(vars(backbone).pop, "encode_conditioned")
        yield states
    states += outputs[-1:]
