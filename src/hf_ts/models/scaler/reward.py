"""Selection among candidates by a reward model, which the paper compares with but does not describe."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_ts.layers.losses import compute_masked_mean


class RewardModel(nn.Module):
    """Scores candidate forecasts. They differ by learned embeddings, not by sampling, so they are deterministic."""

    def __init__(self, num_candidates: int, width: int, horizon: int) -> None:
        super().__init__()
        self.candidate_embeddings = nn.Parameter(0.5 * torch.randn(num_candidates, width))
        self.scorer = nn.Sequential(nn.Linear(width + horizon, 64), nn.GELU(), nn.Linear(64, 1, bias=False))

    def forward(self, block: Tensor, forecast: Tensor) -> Tensor:
        """Return `(series, candidates)` scores from each candidate's last block and its forecast."""
        return self.scorer(torch.cat([block.mean(2), forecast], dim=-1).detach())[..., 0].float()

    @staticmethod
    def compute_loss(scores: Tensor, errors: Tensor, valid_mask: Tensor) -> Tensor:
        """Regress `scores` on advantages, and minimize only the best candidate's error, which keeps them diverse."""
        advantage = (errors.mean(1, keepdim=True) - errors).detach()
        ranking = F.mse_loss(scores, advantage, reduction="none").mean(1)
        return compute_masked_mean(ranking + errors.amin(1), valid_mask)
