"""The pre-training objectives of WinoTS (Section 3.2 and Table 6)."""

from collections.abc import Callable
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_ts.layers.losses import compute_masked_mean
from hf_ts.layers.matmul import Linear
from hf_ts.layers.normalization import safe_divide
from hf_ts.models.winots.configuration_winots import WinoTSConfig
from hf_ts.models.winots.encoder import WinoTSEncoder
from hf_ts.models.winots.views import View, make_views

ProcessSum = Callable[[Tensor], Tensor]


class Objective(nn.Module):
    """A loss on unlabeled windows, with the modules that it needs in addition to the pre-trained encoder."""

    def __init__(self, config: WinoTSConfig, encoder: WinoTSEncoder) -> None:
        super().__init__()
        self.config = config

    def forward(self, encoder: WinoTSEncoder, values: Tensor, observed_mask: Tensor) -> Tensor:
        """Return the scalar loss on standardized `(batch, context, channels)`."""
        raise NotImplementedError

    def update_teacher(
        self, encoder: WinoTSEncoder, momentum: float, sum_over_processes: ProcessSum
    ) -> dict[str, Tensor]:
        """Update the moving averages with decay `momentum` after an optimizer step, and return metrics to log."""
        return {}


class TeacherObjective(Objective):
    """Trains a student. The model's encoder is its teacher: the moving average of the student's weights (Eq. 15)."""

    def __init__(self, config: WinoTSConfig, encoder: WinoTSEncoder) -> None:
        super().__init__(config, encoder)
        self.student = deepcopy(encoder)

    def update_teacher(
        self, encoder: WinoTSEncoder, momentum: float, sum_over_processes: ProcessSum
    ) -> dict[str, Tensor]:
        update_ema(encoder, self.student, momentum)
        return {}


@torch.no_grad()
def update_ema(teacher: nn.Module, student: nn.Module, momentum: float) -> None:
    torch._foreach_lerp_(list(teacher.parameters()), list(student.parameters()), 1 - momentum)


class ProjectionHead(nn.Module):
    """Three layers to a unit-length bottleneck, then its cosine with each prototype (Appendix A.1)."""

    def __init__(self, config: WinoTSConfig, width: int) -> None:
        super().__init__()
        hidden_width, bottleneck = config.projection_width, config.bottleneck_width
        layers = [Linear(width, hidden_width), Linear(hidden_width, hidden_width), Linear(hidden_width, bottleneck)]
        for layer in layers:
            nn.init.zeros_(layer.bias)  # Random biases would dominate the input and give all windows one output.
        self.layers = nn.Sequential(layers[0], nn.GELU(), layers[1], nn.GELU(), layers[2])
        self.prototypes = nn.Parameter(torch.randn(config.num_prototypes, bottleneck) / bottleneck**0.5)

    def forward(self, pooled: Tensor) -> Tensor:
        return F.linear(F.normalize(self.layers(pooled), dim=-1), F.normalize(self.prototypes, dim=-1)).float()


class Distillation(TeacherObjective):
    """The student matches the teacher's centered and sharpened distribution across views (Eq. 14).

    Each channel of a window is one sample. The center moves in `update_teacher`, once for all the micro-batches and
    processes of a step, so it does not depend on how a batch was divided.
    """

    center: Tensor

    def __init__(self, config: WinoTSConfig, encoder: WinoTSEncoder) -> None:
        super().__init__(config, encoder)
        self.student_head = ProjectionHead(config, encoder.width)
        self.teacher_head = deepcopy(self.student_head)
        self.register_buffer("center", torch.zeros(config.num_prototypes))
        self.teacher_temperature = 0.04
        self.statistic_sums: list[Tensor] = []

    def freeze(self) -> None:
        self.teacher_head.requires_grad_(False)

    def forward(self, encoder: WinoTSEncoder, values: Tensor, observed_mask: Tensor) -> Tensor:
        return self.compute_matching_loss(encoder, make_views(self.config, values, observed_mask))

    def compute_matching_loss(self, encoder: WinoTSEncoder, views: list[View]) -> Tensor:
        """Return the loss of Eq. 14. The teacher and the student each encode only the views that a pair uses."""
        pairs = self.config.view_pairs
        teacher_views, student_views = (sorted(set(side)) for side in zip(*pairs, strict=True))
        valid_mask = torch.stack([view.observed_mask.any(1) for view in views]).all(0).flatten()
        with torch.no_grad():
            logits = self.compute_logits(encoder, self.teacher_head, [views[index] for index in teacher_views])
            targets = ((logits - self.center) / self.teacher_temperature).softmax(-1)
            if self.training:
                entropy = torch.special.entr(targets).sum(-1, keepdim=True)
                statistics = torch.cat([logits, targets, entropy, torch.ones_like(entropy)], dim=-1)
                self.statistic_sums.append(
                    (statistics.sum(0) * valid_mask[:, None]).sum(0)
                )  # A product would be autocast.
        student_logits = self.compute_logits(self.student, self.student_head, [views[index] for index in student_views])
        log_probabilities = (student_logits / self.config.student_temperature).log_softmax(-1)
        entropies = [
            -(targets[teacher_views.index(target)] * log_probabilities[student_views.index(view)]).sum(-1)
            for target, view in pairs
        ]
        return compute_masked_mean(torch.stack(entropies), valid_mask)

    @staticmethod
    def compute_logits(encoder: WinoTSEncoder, head: ProjectionHead, views: list[View]) -> Tensor:
        """Return `(views, batch * channels, prototypes)` logits."""
        pooled = encoder(*(torch.cat(parts) for parts in zip(*views, strict=True))).pooler_output
        return head(pooled).unflatten(0, (len(views), -1)).flatten(1, 2)

    def update_teacher(
        self, encoder: WinoTSEncoder, momentum: float, sum_over_processes: ProcessSum
    ) -> dict[str, Tensor]:
        super().update_teacher(encoder, momentum, sum_over_processes)
        update_ema(self.teacher_head, self.student_head, momentum)
        statistic_sums = sum_over_processes(torch.stack(self.statistic_sums).sum(0))
        self.statistic_sums.clear()
        logits, usage, entropy, has_samples = (statistic_sums / statistic_sums[-1].clamp(min=1)).split(
            [len(self.center)] * 2 + [1, 1]
        )
        self.center.lerp_(logits, has_samples * (1 - self.config.center_momentum))  # Eq. 16 and 17
        usage_entropy = torch.special.entr(usage).sum()
        # Both kinds of collapse, onto one prototype and onto the uniform distribution, take the information to 0.
        information = usage_entropy - entropy[0]
        return {
            "teacher_entropy": entropy[0],
            "prototypes_used": usage_entropy.exp(),
            "teacher_information": information,
        }


def sample_block_mask(config: WinoTSConfig, observed_mask: Tensor) -> Tensor:
    """Return a mask like `observed_mask` that is True in random blocks, which are aligned to the window's end."""
    batch, length, channels = observed_mask.shape
    samples = torch.rand(batch, length // config.block_length + 1, channels, device=observed_mask.device)
    return (samples < config.mask_probability).repeat_interleave(config.block_length, dim=1)[
        :, -length:
    ] & observed_mask


class MaskedReconstruction(Objective):
    """MAE: each token reconstructs its masked time steps."""

    def __init__(self, config: WinoTSConfig, encoder: WinoTSEncoder) -> None:
        super().__init__(config, encoder)
        self.decoder = nn.Linear(encoder.width, encoder.token_span)

    def forward(self, encoder: WinoTSEncoder, values: Tensor, observed_mask: Tensor) -> Tensor:
        block_mask = sample_block_mask(self.config, observed_mask)
        values, started, _, _ = encoder.normalize(values, observed_mask)
        reconstruction = self.decoder(encoder.backbone(values * ~block_mask, started & ~block_mask))
        return compute_masked_mean(
            (reconstruction - encoder.split_into_tokens(values)).square(), encoder.split_into_tokens(block_mask)
        )


class DistillationWithReconstruction(Distillation):
    """Eq. 43."""

    def __init__(self, config: WinoTSConfig, encoder: WinoTSEncoder) -> None:
        super().__init__(config, encoder)
        self.reconstruction = MaskedReconstruction(config, encoder)

    def forward(self, encoder: WinoTSEncoder, values: Tensor, observed_mask: Tensor) -> Tensor:
        distillation = super().forward(encoder, values, observed_mask)
        reconstruction = self.reconstruction(self.student, values, observed_mask)
        return torch.lerp(reconstruction, distillation, self.config.distillation_weight)


class NextBlockPrediction(Objective):
    """NTP. The backbones are not causal, so a window gives one prediction: its last block, from all that precedes."""

    def __init__(self, config: WinoTSConfig, encoder: WinoTSEncoder) -> None:
        super().__init__(config, encoder)
        self.block_length = min(config.block_length, config.context_length // 2)
        self.decoder = nn.Linear(encoder.num_tokens * encoder.width, self.block_length)

    def forward(self, encoder: WinoTSEncoder, values: Tensor, observed_mask: Tensor) -> Tensor:
        past = encoder.fit_to_context(values[:, : -self.block_length], observed_mask[:, : -self.block_length])
        standard, started, loc, scale = encoder.normalize(*past)
        forecast = loc + scale * self.decoder(encoder.backbone(standard, started).flatten(2)).mT
        observed = observed_mask[:, -self.block_length :]
        # In the series' units: relative to a nearly constant window, an ordinary step would be a huge error.
        error = forecast - values[:, -self.block_length :].where(observed, 0.0)
        return compute_masked_mean(error.square(), observed).float()


class LatentPrediction(TeacherObjective):
    """JEPA: from a window with masked blocks, the student predicts the teacher's tokens of those blocks."""

    def __init__(self, config: WinoTSConfig, encoder: WinoTSEncoder) -> None:
        super().__init__(config, encoder)
        hidden_width = config.backbone.ffn_width
        self.predictor = nn.Sequential(
            nn.Linear(encoder.width, hidden_width), nn.GELU(), nn.Linear(hidden_width, encoder.width)
        )

    def forward(self, encoder: WinoTSEncoder, values: Tensor, observed_mask: Tensor) -> Tensor:
        block_mask = sample_block_mask(self.config, observed_mask)
        values, started, _, _ = encoder.normalize(values, observed_mask)
        with torch.no_grad():
            targets = F.layer_norm(encoder.backbone(values, started), [encoder.width])
        predicted = self.predictor(self.student.backbone(values * ~block_mask, started & ~block_mask))
        weights = encoder.split_into_tokens(block_mask).sum(-1)
        return safe_divide(((predicted - targets).square().mean(-1) * weights).sum(), weights.sum())


OBJECTIVES: dict[str, type[Objective]] = {
    "distillation": Distillation,
    "distillation_mae": DistillationWithReconstruction,
    "mae": MaskedReconstruction,
    "ntp": NextBlockPrediction,
    "jepa": LatentPrediction,
}
