import datasets
import numpy as np
import pandas as pd
import pytest

from hf_ts import Forecaster, InputError
from hf_ts.cli.main import main
from hf_ts.data import partitioning
from hf_ts.data.options import ReadOptions

SMALL = {"max_steps": 5, "forecaster_config.width": 8, "forecaster_config.ffn_width": 8}
DAYS = pd.date_range("2024-01-03", periods=120)


@pytest.fixture
def reduce_size_limits(monkeypatch):
    def reduce_limits():
        for name, cells in {"MAX_UNPARTITIONED_CELLS": 4000, "PARTITION_CELLS": 2000, "_BATCH_CELLS": 1500}.items():
            monkeypatch.setattr(partitioning, name, cells)

    return reduce_limits


@pytest.fixture(scope="module")
def sales():
    """In order of time. Only the series `007` reaches the first and the last day."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"store": np.repeat([f"{n:03}" for n in range(40)], 120), "date": np.tile(DAYS, 40)})
    frame["y"] = rng.poisson(20, len(frame)) * np.repeat(rng.uniform(1, 100, 40), 120)
    valid_mask = frame["date"].between(DAYS[9], DAYS[-12]) | (frame["store"] == "007")
    return frame[valid_mask].sort_values("date", kind="stable", ignore_index=True)


def sort_by_store(forecast):
    return forecast.astype({"store": "str"}).sort_values(["store", "date"], ignore_index=True)


@pytest.mark.parametrize("reading", [{}, {"fill_missing": "zero"}, {"freq": "W", "aggregate": "sum"}], ids=str)
@pytest.mark.parametrize("kind", ["file", "categories", "directory", "dataset"])
def test_partitions_give_the_forecast_of_the_whole_table(sales, reduce_size_limits, tmp_path, kind, reading):
    forecaster, source = Forecaster(3, **SMALL).fit(sales, **reading), tmp_path / "sales.parquet"
    if kind == "dataset":
        source = datasets.Dataset.from_pandas(sales.sample(frac=1, random_state=0), preserve_index=False).shuffle(0)
    elif kind == "directory":
        source.mkdir()
        for number in range(3):
            sales[number::3].to_parquet(source / f"{number}.parquet")
    else:
        sales.astype({"store": "category" if kind == "categories" else "str"}).to_parquet(source, row_group_size=300)
    expected = forecaster.predict_df(source, **reading)
    reduce_size_limits()
    chunks = list(forecaster.predict_chunks(source, **reading))
    assert len(chunks) > 4
    pd.testing.assert_frame_equal(sort_by_store(pd.concat(chunks)), sort_by_store(expected), rtol=1e-4)


@pytest.mark.parametrize("reading", [{}, {"freq": "W", "aggregate": "sum"}], ids=str)
def test_an_id_that_the_head_of_the_table_does_not_show_is_found(sales, reduce_size_limits, tmp_path, reading):
    items = sales.rename(columns={"store": "item"})
    pd.concat([items.assign(zone="a"), items.assign(zone="b", y=items["y"] * 100)]).to_parquet(
        path := tmp_path / "sales.parquet", index=False
    )
    expected = Forecaster(3).read(path, **reading)
    reduce_size_limits()
    tables = list(Forecaster(3).read_partitions(path, **reading))
    assert len(tables) > 1 and sum(len(table.series) for table in tables) == len(expected.series) == 80
    assert sum(np.nansum(table.series.values) for table in tables) == pytest.approx(np.nansum(expected.series.values))


def test_command_trains_on_one_partition_and_forecasts_all_with_covariates(sales, reduce_size_limits, tmp_path, capsys):
    future = pd.DataFrame({"date": pd.date_range(DAYS[-12], periods=20)})
    future["promo"] = future["date"].dt.day % 5 == 0
    history = sales.assign(promo=sales["date"].dt.day % 5 == 0)
    history.assign(y=history["y"] * (1 + history["promo"])).to_parquet(tmp_path / "sales.parquet")
    future.to_csv(tmp_path / "future.csv", index=False)
    reduce_size_limits()
    options = ["--horizon", "5", "--max-steps", "5", "--future", tmp_path / "future.csv", "--save", tmp_path / "model"]
    outputs = ["--output", tmp_path / "out.parquet", "--plot", tmp_path / "out.png"]
    with pytest.raises(SystemExit, match="0"):
        main(list(map(str, ["forecast", tmp_path / "sales.parquet", *options, *outputs])))
    forecast, loaded = pd.read_parquet(tmp_path / "out.parquet"), Forecaster.from_pretrained(tmp_path / "model")
    assert forecast.groupby("store").size().tolist() == [5] * 40
    assert loaded.report["data"]["series"] < 15
    assert "trains on this part" in capsys.readouterr().err
    expected = loaded.predict_df(pd.read_parquet(tmp_path / "sales.parquet"), future)
    pd.testing.assert_frame_equal(sort_by_store(forecast), sort_by_store(expected), rtol=1e-4)


def test_an_error_in_a_later_partition_names_its_series(sales, reduce_size_limits, tmp_path):
    sales.assign(y=sales["y"].where(sales.index != len(sales) - 30, np.inf)).to_parquet(tmp_path / "sales.parquet")
    reduce_size_limits()
    with pytest.raises(InputError, match=f"infinite in series store='{sales['store'].iloc[-30]}'"):
        list(partitioning.read_partitions(tmp_path / "sales.parquet", ReadOptions()))


def test_a_table_that_cannot_be_split_is_read_whole(sales, reduce_size_limits, tmp_path):
    sales.pivot(index="date", columns="store", values="y").to_parquet(tmp_path / "wide.parquet")
    sales.astype({"date": "str"}).to_parquet(tmp_path / "text.parquet")
    reduce_size_limits()
    for name in ("wide", "text"):
        (table,) = partitioning.read_partitions(tmp_path / f"{name}.parquet", ReadOptions())
        assert np.isfinite(table.series.values).sum() == len(sales)
