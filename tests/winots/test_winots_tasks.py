import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoConfig, AutoModel

from hf_ts import AnomalyDetector, Classifier, Embedder, Forecaster, InputError, SeriesSet

SHORT_RUN = {"max_steps": 3, "per_device_train_batch_size": 8, "device": "cpu"}


def make_waves(periods, length=120):
    """A long table with one noisy sine for each period."""
    rng = np.random.default_rng(0)
    angles = 2 * np.pi * (np.arange(length) / np.array(periods)[:, None] + rng.random((len(periods), 1)))
    values = np.sin(angles) + 0.1 * rng.standard_normal(angles.shape)
    ids, dates = [f"s{index}" for index in range(len(periods))], pd.date_range("2024-01-01", periods=length)
    return pd.DataFrame({"id": np.repeat(ids, length), "date": np.tile(dates, len(ids)), "y": values.ravel()})


def make_wide_table(*names):
    return (
        make_waves([7] * len(names)).pivot(index="date", columns="id", values="y").set_axis(names, axis=1).reset_index()
    )


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    directory = tmp_path_factory.mktemp("winots") / "encoder"
    Embedder(max_steps=100, context_length=48, device="cpu").fit(make_waves([4, 7, 24] * 8)).save_pretrained(directory)
    return directory


def test_series_of_one_period_are_nearest_neighbors(encoder):
    periods = np.array([4, 7, 24] * 5)
    result = Embedder.from_pretrained(encoder).predict_df(make_waves(periods))
    assert list(result.columns) == ["id", *(f"dim_{index}" for index in range(32))]
    vectors = torch.tensor(result.iloc[:, 1:].to_numpy())
    assert (periods[torch.cdist(vectors, vectors).fill_diagonal_(torch.inf).argmin(1)] == periods).all()


def test_vector_is_the_mean_of_windows_that_cover_the_series_whatever_its_units_or_batch(encoder):
    values, model = np.random.default_rng(0).standard_normal((100, 2)), AutoModel.from_pretrained(encoder)
    vectors = Embedder.from_pretrained(encoder).embed(SeriesSet.from_arrays([values[:9], values, 1e9 + 1e3 * values]))
    with torch.no_grad():
        tiled = model(torch.tensor(np.stack([values[:48], values[4:52], values[52:]]))).pooler_output.mean(0)
        short = model(torch.tensor(values[None, :9])).pooler_output
    np.testing.assert_allclose(vectors, np.stack([short.flatten(), *[tiled.flatten()] * 2]), atol=1e-4)


def test_pretraining_continues_from_init_with_its_student_and_center(encoder):
    before = Embedder(init=encoder, max_steps=0).fit(make_waves([7])).model
    torch.testing.assert_close(
        before.state_dict(), type(before).from_pretrained(encoder).state_dict(), check_device=False
    )
    other = Embedder(init=encoder, max_steps=0, objective="jepa").fit(make_waves([7])).model
    torch.testing.assert_close(other.objective.student.state_dict(), before.encoder.state_dict())
    with pytest.raises(InputError, match="context_length"):
        Embedder(init=encoder, context_length=24).fit(make_waves([7]))


def test_pretrain_takes_files_with_other_columns_and_embed_reads_its_result(command, tmp_path):
    long, channels, saved, result = (tmp_path / name for name in ("long.csv", "wide.csv", "encoder", "vectors.csv"))
    make_waves([4, 7]).to_csv(long, index=False)
    make_wide_table("a", "b", "c").to_csv(channels, index=False)
    assert command("pretrain", long)[0] == 2  # Neither --save nor --push-to-hub.
    assert command("pretrain", long, channels, "--max-steps", 2, "--save", saved)[0] == 0
    assert AutoModel.from_pretrained(saved).config.training_summary["data"] == {"series": 5, "channels": 1, "rows": 600}
    assert command("embed", channels, "--model", saved, "--output", result)[0] == 0
    assert pd.read_csv(result).shape == (1, 3 * 32)
    assert command("embed", long, "--max-steps", 2, "--output", result)[0] == 0
    assert pd.read_csv(result)["id"].tolist() == ["s0", "s1"]


def test_an_encoder_of_several_tables_takes_all_the_columns_of_a_later_one(tmp_path):
    table = make_wide_table("a", "b", "c")
    embedder = Embedder(max_steps=0).fit(table, make_wide_table("a"))
    assert embedder.predict_df(table).shape == (1, 3 * 32)
    embedder.save_pretrained(tmp_path / "encoder")
    forecast = Forecaster(7, init=tmp_path / "encoder", max_steps=0).fit(table).predict_df(table)
    assert set(forecast["target_name"]) == {"a", "b", "c"}


@pytest.mark.parametrize("task", [Forecaster, AnomalyDetector, Classifier])
def test_an_encoder_instead_of_a_trained_model_is_refused_with_the_remedy(encoder, task):
    with pytest.raises(InputError, match=r"no trained head.*init"):
        task.from_pretrained(encoder)


@pytest.mark.parametrize("name", ["detect", "classify", "embed"])
def test_a_reader_that_closes_the_pipe_does_not_lose_the_model(name, command, tmp_path, monkeypatch):
    def raise_broken_pipe(*_):
        raise BrokenPipeError

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(f"hf_ts.cli.{name}.write_table", raise_broken_pipe)
    make_waves([4, 7]).assign(label=lambda table: table["id"]).to_csv("data.csv", index=False)
    train = ["--train", "data.csv"] if name == "classify" else []
    assert command(name, "data.csv", *train, "--id-column", "id", "--max-steps", 0, "--save", "model")[0] != 0
    assert AutoConfig.from_pretrained("model").training_summary["data"]


@pytest.mark.parametrize("probe", [True, False])
def test_a_probe_freezes_the_encoder_and_fine_tuning_updates_it(encoder, probe):
    options = SHORT_RUN | {"max_steps": 20, "use_anchor": False, "linear_probe": probe}
    core = Forecaster(7, init=encoder, **options).fit(make_waves([7] * 4)).model.network
    teacher = AutoModel.from_pretrained(encoder).encoder
    assert all(map(torch.equal, core.backbone.parameters(), teacher.backbone.parameters(), strict=True)) == probe
    torch.testing.assert_close(core.pooling.state_dict(), teacher.pooling.state_dict())


def test_forecaster_starts_from_the_teacher_that_it_pretrained():
    options = SHORT_RUN | {"linear_probe": True}
    fits = [Forecaster(7, "winots", **options, **{"pretraining.max_steps": n}).fit(make_waves([7])) for n in (0, 3)]
    assert not torch.equal(*(fit.model.network.backbone.embedding.weight for fit in fits))


@pytest.mark.parametrize("optimizer", ["adam", "prodigy"])
def test_fine_tuned_network_forecasts_a_table_with_other_channels(optimizer):
    options = {"use_anchor": False, "use_experts": False, "optimizer": optimizer, "pretraining.max_steps": 2}
    forecaster = Forecaster(7, "winots", max_steps=80, per_device_train_batch_size=32, **options).fit(
        make_wide_table("a", "b")
    )
    other = make_wide_table("p", "q", "r")
    forecast = forecaster.predict_df(other[:-7])["predictions"].to_numpy()
    assert np.abs(forecast - other.iloc[-7:, 1:].to_numpy().T.ravel()).mean() < 0.25  # A flat forecast has 0.64.


def test_paper_preset_has_the_papers_sizes():
    config = Embedder(preset="paper", max_steps=0).fit(make_waves([7])).model.config
    backbone = config.backbone
    assert (backbone.depth, backbone.width, backbone.ffn_width, backbone.patch_length) == (4, 128, 256, 1)
    assert (config.context_length, config.projection_width, config.num_prototypes) == (336, 2048, 1024)


def test_example_saves_an_encoder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["pretrain_winots.py", "--max-steps", "2"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "pretrain_winots.py"))
    assert AutoModel.from_pretrained("winots-encoder")(torch.randn(2, 336, 3)).pooler_output.shape == (2, 3, 32)
