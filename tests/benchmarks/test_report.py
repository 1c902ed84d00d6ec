from dataclasses import replace
from pathlib import Path

import pytest

from hf_ts.benchmarks.recipes import load_recipes
from hf_ts.benchmarks.records import Record, append_record, build_result_table, read_records
from hf_ts.benchmarks.report import render_results_page, write_report
from hf_ts.benchmarks.run import Run
from hf_ts.errors import InputError


def build_record(run, windows=100, stages=None, components=None, **scores):
    scores = {run.method: scores, "naive2" if "smape" in scores else "linear-anchor": dict.fromkeys(scores, 8.0)}
    components = components or [run.method]
    return Record(
        run, windows, scores, stages or {}, 7.0, 12.0, "digest", "2027-01-01", {"hf_ts": "0.1"}, "A CPU", {}, components
    )


def build_long_run(horizon, **options):
    return Run("ETTh1", "adaptive-scale", horizon, **options)


def test_the_page_shows_mean_spread_baseline_paper_and_what_was_not_run():
    page = render_results_page(
        [build_record(build_long_run(96, seed=seed), mse=mse, mae=1) for seed, mse in enumerate((0.3, 0.4, 0.5))]
    )
    assert "| ETTh1 | **adaptive-scale** | 0.400 ± 0.100 | not run | not run | not run | not run | 3 | 12 |" in page
    assert "| ETTh1 | linear-anchor | 8.000 | not run |" in page
    assert "*paper's figure: SCALER, Tables 1 and 11* | 0.345 | 0.374 | 0.385 | 0.399 | 0.376 |" in page
    assert "Not run: ETTh2, ETTm1, ETTm2, weather, exchange, ILI." in page
    assert all(
        f"`{name}`" in page.partition("## Not run")[2] for name in load_recipes() if name != "default-long-horizons"
    )


def test_a_mean_over_horizons_never_mixes_strides():
    runs = [build_long_run(horizon) for horizon in (96, 192, 336, 720)]
    records = [build_record(run, mse=mse, mae=1) for run, mse in zip(runs, (1, 2, 3, 6), strict=True)]
    assert "| 1.000 | 2.000 | 3.000 | 6.000 | 3.000 | 1 |" in render_results_page(records)
    page = render_results_page([*records[:3], replace(records[3], run=build_long_run(720, stride=5))])
    assert "| 1.000 | 2.000 | 3.000 | not run | not run |" in page
    assert (
        "| ETTh1 (strided: 1 window in 5) | **adaptive-scale** | not run | not run | not run | 6.000 | not run" in page
    )


def test_a_run_with_other_settings_is_never_shown_as_a_recipes():
    page = render_results_page([build_record(build_long_run(96, settings={"prior": "a|b`<c>"}), mse=0.123)])
    assert "**adaptive-scale**" not in page and "mse 0.123" in page.partition("## Runs outside the recipes")[2]
    assert r'"a\u007cb\u0060<c>"' in page


def test_pooled_frequencies_are_weighted_by_their_series_and_owa_is_taken_after_pooling():
    parts = [("weekly", 13, 100, 2.0), ("daily", 14, 200, 4.0), ("hourly", 48, 100, 14.0)]
    records = [build_record(Run(f"m4-{f}", "adaptive-scale", h), n, smape=x, mase=x / 3, owa=9) for f, h, n, x in parts]
    page = render_results_page(records)
    assert "| m4 others | **adaptive-scale** | 6.00 | 2.000 | 0.500 |" in page and "m4 average" not in page


def test_the_llm_comparison_shows_each_stage():
    name, run = load_recipes()["scaler-llm"].plan_variant_runs()[0]
    page = render_results_page([build_record(run, stages={"stage-1": {"mse": 0.7, "mae": 0.6}}, mse=0.5, mae=0.4)])
    assert f"| {name}, stage-1 | 0.700 | 0.600 |" in page and "| **random LLM** | not run |" in page


def test_a_model_whose_network_has_no_weight_is_labeled_by_its_components(tmp_path):
    rocket = build_record(Run("JapaneseVowels", "winots"), components=["rocket"], accuracy=0.9)
    blend = build_record(Run("Handwriting", "winots"), components=["rocket", "winots"], accuracy=0.7)
    for record, score in ((rocket, 0.9), (blend, 0.6)):
        record.scores["rocket"] = record.scores.pop("linear-anchor") | {"accuracy": score}
        append_record(tmp_path / "records.jsonl", record)
    table = build_result_table([("winots", rocket), ("winots", blend)])
    expected = [["rocket", 0.9, "rocket"], ["winots", 0.7, "rocket + winots"], ["rocket", 0.6, ""]]
    assert table[["model", "accuracy", "components"]].to_numpy().tolist() == expected
    page, rocket_card, blend_card = write_report(tmp_path / "records.jsonl", tmp_path)
    rows = [line.split(" | ")[1] for line in page.read_text().splitlines() if line.startswith("| JapaneseVowels")]
    assert [row for row in rows if "paper" not in row] == ["**rocket**"]
    assert (rocket_card.name, blend_card.name) == ("rocket-JapaneseVowels.md", "winots-Handwriting.md")
    assert "# rocket on JapaneseVowels" in rocket_card.read_text() and "- winots" not in rocket_card.read_text()


def test_a_component_with_weight_in_only_some_seeds_is_counted():
    records = [
        build_record(build_long_run(96, seed=seed), components=components, mse=1.0)
        for seed, components in enumerate([["ridge"], ["ridge", "adaptive-scale"]])
    ]
    row = build_result_table([("adaptive-scale", record) for record in records]).iloc[0]
    assert (row["model"], row["seeds"]) == ("adaptive-scale", 2)
    assert row["components"] == "ridge + adaptive-scale (1 of 2 runs)"


def test_committed_page_and_cards_match_the_committed_records(tmp_path):
    root = Path(__file__).parents[2]
    paths = [path.relative_to(tmp_path) for path in write_report(root / "results" / "records.jsonl", tmp_path)]
    assert {path.name for path in paths[1:]} == {path.name for path in (root / "model_cards" / "runs").iterdir()}
    for path in paths:
        assert (root / path).read_bytes() == (tmp_path / path).read_bytes(), "Run `hf-ts benchmark report`."


def test_records_contain_no_local_path_and_a_repeated_run_replaces_its_record(tmp_path):
    run, file = build_long_run(96, settings={"llm": str(tmp_path / "my-llm")}), tmp_path / "records.jsonl"
    append_record(file, build_record(run, mse=1.0))
    file.write_text(file.read_text().strip())
    append_record(file, build_record(run, mse=float("nan")))
    assert str(tmp_path) not in file.read_text() and "NaN" not in file.read_text()
    assert [record.scores["adaptive-scale"] for record in read_records(file)] == [{"mse": None}]
    file.write_text(file.read_text() + '{"run": ')
    with pytest.raises(InputError, match="Line 3"):
        read_records(file)


def test_the_report_replaces_only_what_it_wrote(tmp_path):
    file = tmp_path / "records.jsonl"
    append_record(file, build_record(build_long_run(96), mse=0.25))
    page, card = write_report(file, tmp_path)
    assert "mse 0.250" in card.read_text() and "A CPU" in card.read_text()
    (card.parent / "notes.md").write_text("mine")
    file.unlink()
    append_record(file, build_record(Run("MSL", "winots"), auc_pr=0.25))
    write_report(file, tmp_path)
    assert sorted(path.name for path in card.parent.iterdir()) == ["notes.md", "winots-MSL.md"]
    page.write_text("my own results")
    with pytest.raises(InputError, match="not written by this command"):
        write_report(file, tmp_path)
    assert page.read_text() == "my own results"
