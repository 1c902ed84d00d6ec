from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional as F
from transformers import AutoModel

from hf_ts import (
    Classifier,
    Embedder,
    Forecaster,
    InputError,
    SeriesSet,
    WinoTSClassificationConfig,
    WinoTSForClassification,
)
from hf_ts.data.segments import downsample_series
from hf_ts.estimators import logit_blending, rocket_classifier
from hf_ts.estimators.logit_blending import LogitBlender
from hf_ts.estimators.rocket_classifier import RocketClassifier, compute_segment_weights
from hf_ts.models.winots.modeling_classification import augment_cases
from hf_ts.tasks.cases import read_cases
from hf_ts.tasks.classification import presets

SMALL = {"num_kernels": 64, "mixer_width": 16, "backbone.width": 8, "pretraining.max_steps": 2}


def make_gestures(count, seed):
    """Cases of 20 to 40 steps. The label says whether the second channel rises, falls or has a bump."""
    random = np.random.default_rng(seed)
    labels, cases = np.arange(count) % 3, []
    for label in labels:
        time = np.linspace(-1, 1, random.integers(20, 41))
        shape = [time, -time, 1 - 2 * np.abs(time)][label]
        cases.append(np.column_stack([100 + 0 * time, shape]) + 0.2 * random.normal(size=(len(time), 2)))
    return cases, labels


def make_long_table(count, seed):
    cases, labels = make_gestures(count, seed)
    return pd.concat(
        pd.DataFrame(case, columns=["level", "angle"]).assign(
            case_id=f"secret-{count - index}", step=range(len(case)), kind=10 * label
        )
        for index, (case, label) in enumerate(zip(cases, labels, strict=True))
    )


def fit_classifier(count=30, **settings):
    cases, labels = make_gestures(count, 0)
    return Classifier(**{"max_steps": 0} | SMALL | settings).fit_series(SeriesSet.from_arrays(cases), labels)


def compute_accuracy(classifier):
    cases, labels = make_gestures(60, 1)
    return (classifier.predict_series(SeriesSet.from_arrays(cases)).labels == labels).mean()


@pytest.fixture(scope="module")
def classifier():
    classifier = fit_classifier(max_steps=10)
    classifier.model.blender.weights.fill_(0.5)  # Both components are then under test, whichever validation preferred.
    return classifier


@pytest.mark.parametrize("settings", [{}, {"use_anchor": False, "max_steps": 60}], ids=["rocket", "network"])
def test_each_component_alone_labels_new_cases_of_unequal_length(settings):
    assert compute_accuracy(fit_classifier(**settings)) >= 0.95


def test_the_network_trains_if_rocket_makes_errors_or_steps_are_requested(monkeypatch):
    short_preset = replace(presets.PRESETS["default"], get_arguments=lambda *_: {"max_steps": 2})
    monkeypatch.setitem(presets.PRESETS, "default", short_preset)
    cases, labels = make_gestures(100, 0)
    shuffled = np.random.default_rng(0).permutation(labels)

    def list_models(labels, **settings):
        report = Classifier(**SMALL, **settings).fit_series(SeriesSet.from_arrays(cases[: len(labels)]), labels).report
        return [row["model"] for row in report["validation"]]

    assert list_models(labels) == list_models(shuffled[:99]) == ["rocket"]
    assert list_models(shuffled) == list_models(labels, max_steps=2) == ["rocket", "winots", "blend"]


def test_an_encoder_that_was_never_trained_is_not_used_as_one(tmp_path):
    fit_classifier().save_pretrained(tmp_path / "model")
    series = SeriesSet.from_arrays(make_gestures(6, 0)[0])
    assert Classifier.from_pretrained(tmp_path / "model").report["components"] == ["rocket"]
    assert "Self-Distillation" not in (tmp_path / "model" / "README.md").read_text()
    for use in (
        lambda: AutoModel.from_pretrained(tmp_path / "model"),
        lambda: Embedder.from_pretrained(tmp_path / "model").embed(series),
        lambda: Embedder(init=tmp_path / "model").fit_series(series),
        lambda: Forecaster(3, init=tmp_path / "model").fit_series(series),
    ):
        with pytest.raises(InputError, match="never trained"):
            use()


def test_paper_preset_is_a_linear_head_that_learns():
    classifier = fit_classifier(preset="paper", max_steps=60, mixer_width=0, projection_width=8, learning_rate=0.01)
    assert not hasattr(classifier.model, "rocket")
    assert compute_accuracy(classifier) > 0.6


def test_logits_do_not_depend_on_the_padding_or_the_batch(classifier):
    case = torch.tensor(make_gestures(1, 2)[0][0], device=classifier.device)[None, :20]
    expected = classifier.model(case).logits
    padded = torch.cat([F.pad(case, (0, 0, *sides), value=7.0) for sides in ((0, 50), (25, 25), (50, 0))])
    torch.testing.assert_close(classifier.model(padded, padded != 7).logits, expected.expand(3, -1), atol=1e-4, rtol=0)


def test_cases_with_gaps_or_more_steps_than_training_are_labeled(classifier):
    cases, labels = make_gestures(12, 3)
    longer = [np.repeat(case, 5, axis=0) for case in cases]
    for case in cases:
        case[5:8] = np.nan
    assert (classifier.predict_series(SeriesSet.from_arrays(cases + longer)).labels == np.tile(labels, 2)).mean() > 0.9
    with pytest.raises(InputError, match="longer than"):
        classifier.model(torch.tensor(longer[0], device=classifier.device)[None])


def test_downsampling_averages_long_cases_and_leaves_the_others():
    short = downsample_series(SeriesSet.from_arrays([np.array([1, 3, np.nan, 5, 6, 8]), np.array([2.0, 4])]), 3)
    assert (short.values[:, 0].tolist(), short.lengths.tolist()) == ([2, 5, 7, 2, 4], [3, 2])


def test_pooling_ignores_padding_and_follows_a_cases_own_length():
    weights = compute_segment_weights(torch.tensor([[False, False, True, True]]), 2)[0]
    torch.testing.assert_close(weights, torch.tensor([[0, 0, 0], [0, 0, 0], [0.5, 1, 0], [0.5, 0, 1]]))


def test_distortion_keeps_a_rising_case_rising_and_its_padding_empty():
    torch.manual_seed(0)
    valid_mask = (torch.arange(30) >= 10).expand(50, -1)
    values = (torch.arange(30.0) * valid_mask)[:, None]
    warped = augment_cases(values, valid_mask, 0.5)
    assert (warped[..., :10] == 0).all()
    assert (warped[..., 10:] > 0).all()
    assert (warped.diff() >= -1e-5).all()
    assert not torch.allclose(warped / warped[..., -1:], values / values[..., -1:], atol=0.05)


@pytest.mark.parametrize("segment_weight", [0.0, 3.0])
def test_leave_one_out_logits_equal_those_of_refitting_without_each_case(segment_weight, monkeypatch):
    monkeypatch.setattr(rocket_classifier, "_SEGMENT_WEIGHTS", (segment_weight,))
    monkeypatch.setattr(rocket_classifier, "_RIDGE_PENALTIES", (0.1,))
    monkeypatch.setattr(logit_blending, "_LOGIT_SCALES", (2.0,))
    torch.manual_seed(0)
    rocket, values, labels = RocketClassifier(2, 16, 16, 1, 3, True), torch.randn(12, 2, 16), torch.arange(12) % 3
    valid_mask = torch.ones(12, 16, dtype=torch.bool)
    held_out_logits = rocket.fit(values, valid_mask, labels)

    features = rocket.compute_features(values, valid_mask).double()
    # With one kernel in each group and one segment, the columns alternate between the whole case and the segment.
    column_weights = torch.tensor([1.0, segment_weight]).repeat(32) / (32 * (1 + segment_weight))
    design = F.pad((features - features.mean(0)) / (features.std(0) + 1e-3) * column_weights.sqrt(), (1, 0), value=1)

    def refit_logits(rows):
        gram = design[rows].T @ design[rows] + 0.1 * torch.eye(design.shape[1])
        return 2 * (design @ torch.linalg.solve(gram, design[rows].T @ F.one_hot(labels)[rows].double())).float()

    torch.testing.assert_close(rocket(values, valid_mask), refit_logits(labels >= 0), atol=1e-3, rtol=0)
    for case in range(12):
        torch.testing.assert_close(
            held_out_logits[case], refit_logits(torch.arange(12) != case)[case], atol=1e-3, rtol=0
        )


def test_difference_features_ignore_the_level_of_a_padded_case():
    torch.manual_seed(0)
    rocket, valid_mask = RocketClassifier(1, 32, 64, 0, 2, True), (torch.arange(32) >= 10).expand(8, -1)
    values = torch.randn(8, 1, 32) * valid_mask[:, None]
    rocket.fit(values, valid_mask, torch.arange(8) % 2)
    original, shifted = (
        rocket.compute_features(values + level * valid_mask[:, None], valid_mask).chunk(2, 1) for level in (0, 2)
    )
    torch.testing.assert_close(shifted[1], original[1], atol=1e-3, rtol=0)
    assert not torch.allclose(shifted[0], original[0], atol=0.1)


def test_blend_gives_no_weight_to_an_anticorrelated_classifier():
    torch.manual_seed(0)
    labels = torch.arange(200) % 2
    correlated, anticorrelated = (sign * F.one_hot(labels) + torch.randn(200, 2) for sign in (1, -1))
    blender = LogitBlender()
    blender.fit(correlated, anticorrelated, labels)
    assert blender.weights.bool().tolist() == [True, False]
    blender.fit(anticorrelated, correlated, labels)
    assert blender.weights.bool().tolist() == [False, True]


def test_random_labels_give_low_probabilities():
    random = np.random.default_rng(0)
    train, test = (SeriesSet.from_arrays(list(random.normal(size=(100, 30)))) for _ in range(2))
    classifier = Classifier(max_steps=0, **SMALL).fit_series(train, np.arange(100) % 2)
    assert classifier.report["validation"][0]["accuracy"] < 0.65
    assert classifier.predict_series(test).probabilities.max(1).mean() < 0.65


@pytest.mark.parametrize("seed", range(4))
def test_noise_free_cases_give_finite_probabilities_and_vectors(seed):
    rng = np.random.default_rng(seed)
    steps = np.arange(rng.integers(8, 40))
    shapes = [np.sin(2 * np.pi * steps / 4), steps, steps > len(steps) // 2, 0 * steps]
    offset, scale = rng.choice([0.0, 1e9]), 10.0 ** rng.integers(-9, 10)
    for indices in (rng.integers(4, size=8), [seed] * 8):
        series = SeriesSet.from_arrays([offset + scale * shapes[index] for index in indices])
        classifier = Classifier(max_steps=2 * (seed % 2), **SMALL).fit_series(series, np.arange(8) % 2)
        np.testing.assert_allclose(classifier.predict_series(series).probabilities.sum(1), 1)
        assert np.isfinite(Embedder(max_steps=1, per_device_train_batch_size=4).fit_series(series).embed(series)).all()


def test_a_channel_named_y_is_one_among_the_others():
    table = make_long_table(30, 0).rename(columns={"level": "y", "angle": "x"})
    assert Classifier(max_steps=0, **SMALL).fit(table, "kind").model.config.trained_on["target_names"] == ["y", "x"]


def test_zero_filling_does_not_extend_a_case_to_the_end_of_the_table():
    table = make_long_table(30, 0)
    days = pd.to_timedelta(pd.factorize(table["case_id"])[0], "D")
    table["step"] = pd.Timestamp("2024-01-01") + days + pd.to_timedelta(table["step"].to_numpy(), "min")
    cases = read_cases(table.rename(columns={"step": "time"}), "kind", fill_missing="zero")
    assert cases.series.lengths.tolist() == [len(case) for case in make_gestures(30, 0)[0]]


def test_labels_that_differ_only_in_type_are_refused():
    table = make_long_table(4, 0)
    with pytest.raises(InputError, match="as a number and as text"):
        read_cases(table.assign(kind=[1 if kind else "1" for kind in table["kind"]]), "kind")


def test_a_ts_file_can_be_pretrained_on_and_embedded(tmp_path):
    rows = [":".join(",".join(map(str, channel)) for channel in case.T) + ":a" for case in make_gestures(4, 0)[0]]
    (path := tmp_path / "cases.ts").write_text("\n".join(["@classLabel true a", "@data", *rows]))
    embedder = Embedder(max_steps=1).fit(path)
    vectors = embedder.predict_df(path).set_index("case")
    np.testing.assert_allclose(vectors, embedder.embed(SeriesSet.from_arrays(make_gestures(4, 0)[0])), atol=1e-5)


def test_init_gives_the_classifier_its_encoder(tmp_path):
    embedder = Embedder(max_steps=2, context_length=24).fit_series(SeriesSet.from_arrays(make_gestures(6, 0)[0]))
    embedder.save_pretrained(tmp_path / "encoder")
    cases, labels = make_gestures(30, 0)
    classifier = Classifier(init=tmp_path / "encoder", max_steps=3, linear_probe=True, num_kernels=64)
    weights = classifier.fit_series(SeriesSet.from_arrays(cases), labels).model.encoder.state_dict()
    assert all(weights[name].equal(value) for name, value in embedder.model.encoder.state_dict().items())
    assert compute_accuracy(classifier) >= 0.95


def test_saved_classifier_matches_columns_by_name_and_returns_numbers_as_numbers(tmp_path):
    Classifier(max_steps=0, **SMALL).fit(make_long_table(30, 0), "kind").save_pretrained(tmp_path / "model")
    table = make_long_table(9, 1)
    result = Classifier.from_pretrained(tmp_path / "model").predict_df(table[["angle", "step", "level", "case_id"]])
    assert result["case_id"].tolist() == table["case_id"].unique().tolist()
    assert result["label"].tolist() == [0, 10, 20] * 3
    assert not any(b"secret" in file.read_bytes() for file in (tmp_path / "model").iterdir())


def test_loss_is_the_cross_entropy_of_the_logits():
    config = WinoTSClassificationConfig(context_length=16, num_labels=3, num_kernels=16, label_smoothing=0.0)
    labels = torch.tensor([0, 2])
    output = WinoTSForClassification(config).eval()(torch.randn(2, 10, 1), labels=labels)
    torch.testing.assert_close(output.loss, -output.logits.log_softmax(1)[[0, 1], labels].mean())


@pytest.mark.parametrize(
    ("labels", "message"), [(["a"] * 4, "from 2 to"), (["a", "b"], "one for each"), (["a", None, "b", "b"], "Case 2")]
)
def test_unusable_labels_are_refused(labels, message):
    with pytest.raises(InputError, match=message):
        Classifier().fit_series(SeriesSet.from_arrays(make_gestures(4, 0)[0]), labels)


def write_ts(path, count, seed):
    cases, labels = make_gestures(count, seed)
    lines = [":".join(",".join(map(str, channel)) for channel in case.T) for case in cases]
    body = "\n".join(f"{line}:0{label}" for line, label in zip(lines, labels, strict=True))
    path.write_text(f"@classLabel true 00 01 02\n@data\n{body}\n")
    return path


def test_command_labels_a_ts_file_in_order_and_repeats_it_from_the_checkpoint(command, tmp_path):
    train, test = write_ts(tmp_path / "train.ts", 30, 0), write_ts(tmp_path / "test.ts", 6, 1)
    options = ["--max-steps", 2, "--set", "num_kernels=64", "--save", tmp_path / "model"]
    status, output, errors = command("classify", test, "--train", train, *options)
    assert (status, [line.split(",")[0] for line in output.splitlines()]) == (0, ["label", *["00", "01", "02"] * 2])
    assert "rocket" in errors
    assert "own labels: 1.0000" in errors
    assert command("classify", test, "--model", tmp_path / "model", "--metrics", tmp_path / "scores.csv")[1] == output
    assert pd.read_csv(tmp_path / "scores.csv")["model"].tolist() == ["rocket", "winots", "blend"]


def test_a_ts_file_may_come_from_standard_input(command, tmp_path, monkeypatch):
    train, test = write_ts(tmp_path / "train.ts", 12, 0), write_ts(tmp_path / "test.ts", 3, 1)
    options = ["--max-steps", 0, "--set", "num_kernels=64"]
    status, expected, _ = command("classify", test, "--train", train, *options)
    assert status == 0
    for stdin_file, files in ((test, ["-", "--train", train]), (train, [test, "--train", "-"])):
        with stdin_file.open() as stream:
            monkeypatch.setattr("sys.stdin", stream)
            assert command("classify", *files, *options)[1] == expected


def test_command_takes_a_long_table_whose_label_column_is_empty(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_long_table(30, 0).to_csv("train.csv", index=False)
    make_long_table(3, 1).assign(kind="").to_csv("new.csv", index=False)
    status, output, _ = command(
        "classify", "new.csv", "--train", "train.csv", "--label-column", "kind", "--max-steps", 0
    )
    rows = [line.rpartition(",")[0] for line in output.splitlines()]
    assert (status, rows) == (0, ["case_id,label", "secret-3,0", "secret-2,10", "secret-1,20"])
    assert "--label-column" in command("classify", "new.csv", "--train", "train.csv")[2]
    assert "--train" in command("classify", "new.csv")[2]
