"""`Embedder`: pre-train a WinoTS encoder without labels, and turn each series into one vector."""

from collections.abc import Sequence
from typing import Any, Self, Unpack

import numpy as np
import pandas as pd
import torch

from hf_ts.data.reading import read_table
from hf_ts.data.series import SeriesSet, compute_offsets
from hf_ts.data.standardising import standardised
from hf_ts.data.table import SeriesTable
from hf_ts.data.windows import tile_windows
from hf_ts.errors import InputError
from hf_ts.models.winots import WinoTSModel
from hf_ts.tasks.base import ReadingKeywords, Task, build_read_options
from hf_ts.tasks.cases import is_ts_file, read_ts_frame
from hf_ts.tasks.training_period import compute_last_training_time
from hf_ts.validation import check_reserved_columns

_BATCH_ACTIVATIONS = 2**20


class Embedder(Task):
    """Pre-trains an encoder, which the other tasks take as `init`. It opens the encoder of any WinoTS checkpoint.

    A vector describes the shape of a series, not its level or its units. It has the encoder's width for each channel.
    The options are those of `Task`.
    """

    model_class = WinoTSModel

    def fit(
        self,
        *dfs: Any,
        id_column: str | Sequence[str] | None = None,
        timestamp_column: str | Sequence[str] | None = None,
        target: str | Sequence[str] | None = None,
        **reading: Unpack[ReadingKeywords],
    ) -> Self:
        """Pre-train on frames, datasets or files, whose columns may differ. The keywords are `Forecaster.fit`'s."""
        columns = {"id_column": id_column, "timestamp_column": timestamp_column, "target": target}
        return self.fit_tables([read_unlabeled(df, **columns, **reading) for df in dfs])

    def predict_df(
        self,
        df: Any,
        *,
        id_column: str | Sequence[str] | None = None,
        timestamp_column: str | Sequence[str] | None = None,
        target: str | Sequence[str] | None = None,
        **reading: Unpack[ReadingKeywords],
    ) -> pd.DataFrame:
        """Return one row for each series of `df`: its id, then `dim_0`, `dim_1` and so on."""
        columns = {"id_column": id_column, "timestamp_column": timestamp_column, "target": target}
        return self.predict_table(self.read(df, **columns, **reading))

    def read(self, source: Any, **reading: Any) -> SeriesTable:
        """Read a table with the schema of the model's training table, without its covariates."""
        trained = None if self._model is None else self._model.config.trained_on
        return read_unlabeled(source, trained and trained | {"covariates": []}, **reading)

    def fit_tables(self, tables: Sequence[SeriesTable]) -> Self:
        """Pre-train on tables that have been read."""
        if not tables:
            raise InputError("Pre-training needs at least one table, but none was given.")
        self.reading_summary = "\n".join(table.summary for table in tables)
        series_sets = [table.sort_series_by_id() for table in tables]
        self.fit_series(series_sets[0] if len(series_sets) == 1 else _split_channels(series_sets))
        init_config = self.load_init_config()
        trained_on = init_config and init_config.trained_on
        for table in tables:
            trained_on = {**table.get_schema(), "last_time": compute_last_training_time(table, trained_on)}
        if len({frozenset(table.target_names) for table in tables}) > 1:
            trained_on["target_names"] = []  # Otherwise later tables would be reduced to the last table's columns.
        self.model.config.trained_on = trained_on
        return self

    def fit_series(self, series: SeriesSet) -> Self:
        """Pre-train on arrays."""
        from hf_ts.tasks.embedding.training import fit_encoder  # A saved model never needs the training stack.

        model, report = fit_encoder(self.build_run_context(), series)
        self.finish_run(model, **report)
        return self

    def predict_table(self, table: SeriesTable) -> pd.DataFrame:
        """Return the rows of `predict_df` for a table that has been read."""
        self.reading_summary = table.summary
        vectors = self.embed(table.series)
        if len(invalid_series := np.flatnonzero(~np.isfinite(vectors).all(1))):
            raise InputError(
                f"The vector of {table.get_series_name(invalid_series[0])} is not finite. "
                "Check that each of its channels has values, and none beyond 1e150."
            )
        result = pd.DataFrame(vectors, columns=[f"dim_{index}" for index in range(vectors.shape[1])])
        check_reserved_columns(table.ids.columns, result.columns)
        return pd.concat([table.get_keys(np.arange(len(vectors))), result], axis=1)

    @torch.no_grad()
    def embed(self, series: SeriesSet) -> np.ndarray:
        """Return `(series, channels * width)`: the mean over windows that tile a series, weighted by observed steps."""
        encoder = self.model.encoder
        if not encoder.normalize_windows:
            series = standardised(series)
        windows = tile_windows(series, encoder.context_length, pad_first=False).to(self.device)
        activation_count = series.num_channels * (encoder.num_tokens * encoder.width + encoder.context_length)
        batch_size = max(1, _BATCH_ACTIVATIONS // activation_count)
        sums = np.zeros((len(series), series.num_channels, encoder.width))
        weights = np.zeros((len(series), series.num_channels, 1))
        for start, batch in zip(range(0, len(windows), batch_size), windows.iterate_batches(batch_size), strict=True):
            values, series_indices = batch["past_values"], windows.series_index[start : start + batch_size]
            observed_counts = (~values.isnan()).sum(1)[..., None].cpu().numpy()
            np.add.at(sums, series_indices, encoder(values).pooler_output.cpu().numpy() * observed_counts)
            np.add.at(weights, series_indices, observed_counts)
        return (sums / np.where(weights > 0, weights, np.nan)).reshape(len(series), -1).astype(np.float32)


def read_unlabeled(source: Any, trained: Any = None, **reading: Any) -> SeriesTable:
    """Read a table or a `.ts` file without labels. `trained` is the schema of a model's training table."""
    if is_ts_file(source):
        source, reading = read_ts_frame(source), reading | {"id_column": "case", "timestamp_column": "step"}
    return read_table(source, build_read_options(**reading), trained=trained, as_cases=True)


def _split_channels(series_sets: Sequence[SeriesSet]) -> SeriesSet:
    """Return every channel of every series as a univariate series."""
    values = np.concatenate([series.values.T.ravel() for series in series_sets])
    lengths = np.concatenate([np.tile(series.lengths, series.num_channels) for series in series_sets])
    return SeriesSet(values[:, None], compute_offsets(lengths))
