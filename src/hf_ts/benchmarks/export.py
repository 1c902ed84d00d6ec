"""Write a benchmark as a Parquet dataset with a card, ready for `load_dataset` and the Hub."""

from pathlib import Path

import pyarrow.parquet as pq
from datasets import DatasetDict
from huggingface_hub import DatasetCardData

from hf_ts.benchmarks.catalog import Benchmark
from hf_ts.benchmarks.loading import load_benchmark, to_series
from hf_ts.benchmarks.tables import render_markdown_table
from hf_ts.data.io.output import atomic_directory
from hf_ts.errors import InputError

_HUB_LICENSES = {"CC BY-ND 4.0": "cc-by-nd-4.0", "CC BY 4.0": "cc-by-4.0", "MIT": "mit"}


def export_benchmark(benchmark: Benchmark, output_directory: Path, data_dir: Path | None = None) -> None:
    """Create `output_directory` atomically, with a Parquet file for each split and a card. It must not exist."""
    if benchmark.trained_on:
        raise InputError(f"{benchmark.name} is a pair of datasets. Convert each by its own name.")
    if output_directory.exists():
        raise InputError(f"{output_directory} already exists. Remove it, or choose another output directory.")
    data = load_benchmark(benchmark, data_dir)
    try:
        output_directory.parent.mkdir(parents=True, exist_ok=True)
        with atomic_directory(output_directory) as staging_directory:
            (staging_directory / "data").mkdir()
            for name, split in data.items():
                pq.write_table(split.data.table, staging_directory / "data" / f"{name}.parquet")
            (staging_directory / "README.md").write_text(_render_card(benchmark, data), encoding="utf-8")
    except OSError as error:
        raise InputError(
            f"Cannot write {output_directory} ({error.strerror}). Choose another output directory."
        ) from None


def _render_card(benchmark: Benchmark, data: DatasetDict) -> str:
    files = [{"split": name, "path": f"data/{name}.parquet"} for name in data]
    metadata = DatasetCardData(
        pretty_name=benchmark.name,
        license=_HUB_LICENSES.get(benchmark.license, "unknown"),
        task_categories=["time-series-forecasting"] if benchmark.horizons else ["other"],
        tags=["time-series", "hf_ts"],
        configs=[{"config_name": "default", "data_files": files}],
    )
    row = "a series, and each variable is a list" if "id" in data["train"].column_names else "a time step"
    sizes = [[name, len(split), *to_series(split).values.shape] for name, split in data.items()]
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {benchmark.name}",
        f"Source: {benchmark.origin}. License: {benchmark.license}. Check the publisher's terms before you share it.",
        f"Values as published, in float64, in the splits of `hf-ts benchmark {benchmark.name}`. A row is {row}.",
        render_markdown_table(["split", "rows", "time steps", "variables"], sizes),
    ]
    return "\n\n".join(sections) + "\n"
