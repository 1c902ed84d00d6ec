"""Results are written exactly, safely for spreadsheets, and atomically."""

import csv
import os
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from hf_ts.data.io import output
from hf_ts.data.io.output import atomic_directory, check_outputs, write_table
from hf_ts.data.reading import read_table
from hf_ts.errors import InputError

IDS = ["=1+1", "'=1+1", "@x", "-2+3", "-5", "$x^{", "a'b\"; --", "<b>", "two\nlines", "'plain"]
FRAME = pd.DataFrame(
    {
        "=id": np.repeat(IDS, 3),
        "date": np.tile(pd.date_range("2024", periods=3), len(IDS)),
        "+y": np.random.default_rng(0).normal(size=3 * len(IDS)),
    }
)


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_chunks_written_and_read_again_are_exact(tmp_path, name):
    write_table((FRAME[start : start + 7] for start in range(0, len(FRAME), 7)), tmp_path / name)
    table = read_table(tmp_path / name)
    assert (table.ids.to_dict("list"), table.target_names) == ({"=id": IDS}, ["+y"])
    np.testing.assert_array_equal(table.series.values, FRAME[["+y"]])


def test_csv_escapes_formulas_and_leaves_negative_numbers(capsys):
    write_table(FRAME, None)
    header, *rows = csv.reader(capsys.readouterr().out.splitlines(keepends=True))
    assert header == ["'=id", "date", "'+y"]
    assert [row[0] for row in rows[::3]] == ["'=1+1", "''=1+1", "'@x", "'-2+3", *IDS[4:]]
    assert [float(row[2]) for row in rows] == FRAME["+y"].tolist()


def test_csv_formats_times_flags_and_missing_cells(capsys):
    times = pd.date_range("2024-03-31", periods=2, freq="2h", tz="Europe/Berlin")
    write_table(pd.DataFrame({"t": times, "flag": [True, False], "x": [np.nan, 0.1], "id": ["a", None]}), None)
    assert capsys.readouterr().out.splitlines()[1:] == [
        "2024-03-31 00:00:00+01:00,True,,a",
        "2024-03-31 03:00:00+02:00,False,0.1,",
    ]


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_failed_write_leaves_the_earlier_file(tmp_path, name, failure):
    def chunks():
        yield FRAME
        assert (tmp_path / name).read_text() == "earlier"  # So a kill here would do no harm either.
        raise failure

    (tmp_path / name).write_text("earlier")
    with pytest.raises(failure):
        write_table(chunks(), tmp_path / name)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "earlier"}


@pytest.mark.parametrize("platform", ["linux", "other"])
def test_a_directory_is_replaced_atomically(tmp_path, monkeypatch, platform):
    if platform != "linux":
        monkeypatch.setattr(output.sys, "platform", platform)
    directory = tmp_path / "model"
    with atomic_directory(directory) as staging:
        (staging / "old").touch()
    with pytest.raises(KeyboardInterrupt), atomic_directory(directory, ["old"]) as staging:
        (staging / "incomplete").touch()
        raise KeyboardInterrupt
    assert sorted(tmp_path.rglob("*")) == [directory, directory / "old"]
    with atomic_directory(directory, ["old"]) as staging:
        (staging / "new").touch(mode=0o600)
    assert sorted(tmp_path.rglob("*")) == [directory, directory / "new"]
    (tmp_path / "default_mode").touch()
    assert (directory / "new").stat().st_mode == (tmp_path / "default_mode").stat().st_mode


@pytest.mark.parametrize("failing_rename", range(4))
def test_a_failed_replacement_of_entries_is_rolled_back(tmp_path, monkeypatch, failing_rename):
    directory, rename, calls = tmp_path / "model", Path.rename, count()
    directory.mkdir()
    for name in ("a", "b", "notes"):
        (directory / name).write_text("old")

    def rename_or_fail(source, destination):
        if next(calls) == failing_rename:
            raise KeyboardInterrupt
        return rename(source, destination)

    monkeypatch.setattr(Path, "rename", rename_or_fail)
    with pytest.raises(KeyboardInterrupt), atomic_directory(directory) as staging:
        for name in ("a", "b"):
            (staging / name).write_text("new")
    assert list(tmp_path.iterdir()) == [directory]
    assert {path.name: path.read_text() for path in directory.iterdir()} == {"a": "old", "b": "old", "notes": "old"}


def test_a_file_that_appears_during_the_write_is_kept(tmp_path):
    (tmp_path / "model").mkdir()
    with atomic_directory(tmp_path / "model") as staging:
        (staging / "new").touch()
        (tmp_path / "model" / "notes").touch()
    assert sorted(path.name for path in (tmp_path / "model").iterdir()) == ["new", "notes"]


def test_a_private_file_stays_private(tmp_path):
    (tmp_path / "out.csv").touch(mode=0o600)
    write_table(FRAME, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").stat().st_mode & 0o777 == 0o600


def test_outputs_that_would_lose_data_or_fail_are_refused(tmp_path):
    source, soft, hard, new = (tmp_path / f"{name}.csv" for name in ("source", "soft", "hard", "new"))
    source.touch()
    soft.symlink_to(source)
    os.link(source, hard)
    check_outputs([new, None], [source, "-", None])
    for outputs, message in [
        *(([path], "also an input") for path in (source, soft, hard)),
        ([new, tmp_path / "sub" / ".." / "new.csv"], "Two outputs"),
        ([tmp_path], "is a directory"),
        ([source / "out.csv"], "cannot be written"),
    ]:
        with pytest.raises(InputError, match=message):
            check_outputs(outputs, [source])


def test_an_input_is_protected_under_its_home_relative_name_and_inside_a_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (part := tmp_path / "dataset" / "0.parquet").parent.mkdir()
    part.touch()
    for source in ("~/dataset/0.parquet", part.parent):
        with pytest.raises(InputError, match="also an input"):
            check_outputs([part], [source])


@pytest.mark.parametrize(("is_terminal", "expected"), [(True, "\\x1b[2J"), (False, "\x1b[2J")])
def test_control_characters_reach_a_pipe_but_not_a_terminal(capsys, monkeypatch, is_terminal, expected):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    write_table(pd.DataFrame({"id": ["\x1b[2J"]}), None)
    assert capsys.readouterr().out == f"id\n{expected}\n"
