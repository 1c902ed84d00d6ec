"""Features of a timestamp: its position in the day, week, month and year."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

DAYS_PER_YEAR = 365.2425
# The number of columns of each feature.
CALENDAR_FEATURES = {"time_of_day": 6, "weekday": 7, "day_of_month": 4, "day_of_year": 4}


def select_calendar_features(step_days: float, span_days: float) -> list[str]:
    """Return the features whose cycle has several steps of `step_days`, and occurs twice within `span_days`."""
    # Sub-daily series have too few months for a position in the month to be more than an index of the training rows.
    is_selected = {
        "time_of_day": step_days < 0.9 and span_days >= 2,
        "weekday": step_days < 3 and span_days >= 14,
        "day_of_month": 0.9 <= step_days < 10 and span_days >= 61,
        "day_of_year": step_days < 10 and span_days >= 2 * DAYS_PER_YEAR,
    }
    return [name for name in CALENDAR_FEATURES if is_selected[name]]


def _compute_day_of_month(days: Tensor) -> Tensor:
    """Map integer days since 1970-01-01 to the day of the month, from 0, by Hinnant's `civil_from_days` algorithm."""
    day_of_era = (days + 719_468) % 146_097  # An era has 400 years, and its years start on March 1.
    year = (day_of_era - day_of_era // 1460 + day_of_era // 36_524 - day_of_era // 146_096) // 365
    day_of_year = day_of_era - (365 * year + year // 4 - year // 100)
    return day_of_year - (153 * ((5 * day_of_year + 2) // 153) + 2) // 5


def compute_calendar_features(days: Tensor, names: Sequence[str]) -> Tensor:
    """Map `(...)` wall-clock times, in float64 days since 1970-01-01, to `(..., columns)` float32 features."""
    whole_days = days.floor().long()
    columns = []
    for name in names:
        if name == "weekday":
            columns.append(F.one_hot(whole_days % 7, 7))
            continue
        if name == "day_of_month":
            phase = _compute_day_of_month(whole_days).double() / 30.5
        else:
            phase = days if name == "time_of_day" else days / DAYS_PER_YEAR
        angles = math.tau * (phase % 1)[..., None] * torch.arange(1, CALENDAR_FEATURES[name] // 2 + 1).to(days.device)
        columns += [angles.sin(), angles.cos()]
    return torch.cat([column.float() for column in columns], -1)
