"""Category levels stored as digests, so that a checkpoint matches a column's values without containing them.

A stored level is `scrypt$<cost>$<salt>$<digest>`. Matching needs no secret, so anyone who has the checkpoint can test
a guessed value; the salt and the cost only make each guess slow and prevent precomputed tables.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import pandas as pd

from hf_ts.data.limits import MAX_CATEGORY_LEVELS
from hf_ts.data.schema.covariates import Covariate
from hf_ts.errors import InputError
from hf_ts.formatting import quote_value

# The cost is log2 of scrypt's N. It decreases for large columns, so that hashing one takes a few seconds at most.
_MIN_COST, _MAX_COST, _COLUMN_COST = 4, 12, 20
_DIGEST_PATTERN = re.compile(r"scrypt\$([4-9]|1[0-2])\$([0-9a-f]{16})\$[0-9a-f]{16}")


def hash_levels(name: str, levels: Sequence[str], value_count: int | None = None) -> list[str]:
    """Return the stored form of `levels`, in the same order. Levels that are already digests are unchanged.

    Args:
        name: The column name.
        levels: The values to store.
        value_count: The number of distinct values in the column, all of which are hashed when it is matched. The
            default is the number of levels.
    """
    if not levels or _DIGEST_PATTERN.fullmatch(levels[0]):
        return list(levels)
    cost = max(_MIN_COST, min(_MAX_COST, _COLUMN_COST - (value_count or len(levels)).bit_length()))
    # A salt derived from the whole column keeps training reproducible, and is as slow to test as one level.
    salt = _compute_digest(json.dumps([name, *levels]), "", cost)
    return [_format_level(level, salt, cost) for level in levels]


def hash_covariate_levels(covariates: Sequence[Covariate]) -> list[Covariate]:
    """Return copies of `covariates` whose levels are digests."""
    return [
        {**covariate, "levels": covariate["levels"] and hash_levels(covariate["name"], covariate["levels"])}
        for covariate in covariates
    ]


def match_levels(name: str, values: pd.Index, levels: Sequence[str]) -> np.ndarray:
    """Return the index in `levels`, which are digests or text, of each value of column `name`; -1 if none."""
    if levels and (match := _DIGEST_PATTERN.fullmatch(levels[0])):
        if len(values) > (limit := max(MAX_CATEGORY_LEVELS + 1, 2 << (_COLUMN_COST - int(match[1])))):
            raise InputError(
                f"The covariate {quote_value(name)} has {len(values) - 1:,} different values; the limit for this model "
                f"is {limit - 1:,}. Use the categories that it was trained with."
            )
        values = pd.Index([_format_level(value, match[2], int(match[1])) for value in values], dtype="str")
    return pd.Index(levels, dtype="str").get_indexer(values)


def _format_level(value: str, salt: str, cost: int) -> str:
    return f"scrypt${cost}${salt}${_compute_digest(value, salt, cost)}"


@lru_cache(maxsize=1 << 15)
def _compute_digest(value: str, salt: str, cost: int) -> str:
    return hashlib.scrypt(value.encode(), salt=salt.encode(), n=1 << cost, r=8, p=1, dklen=8).hex()
