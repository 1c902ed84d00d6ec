"""Locate a benchmark's files in a data directory, or download them from their public source."""

from pathlib import Path

lazy from datasets import DownloadConfig, DownloadManager
lazy from httpx2 import HTTPError
lazy from huggingface_hub import hf_hub_download, try_to_load_from_cache

from hf_ts.benchmarks.catalog import DATASETS, HUB_REPO, Benchmark, find_local_file
from hf_ts.errors import InputError, format_option


def is_dataset_available(benchmark: Benchmark, data_dir: Path | None) -> bool:
    """Return whether `data_dir` has every file of `benchmark` or, if it is None, whether each has a URL."""
    if benchmark.trained_on and not is_dataset_available(DATASETS[benchmark.trained_on], data_dir):
        return False
    return all(find_local_file(data_dir, file) if data_dir else benchmark.urls for file in benchmark.files)


def locate_files(benchmark: Benchmark, data_dir: Path | None) -> list[Path]:
    """Return one path for each of `benchmark.files`, from `data_dir` or, if it is None, from the download cache."""
    if not benchmark.files:
        return []
    option = format_option("data_dir")
    required_files = f"{', '.join(benchmark.files)} (a file may be gzipped). Source: {benchmark.origin}."
    if data_dir is not None:
        paths = [path for file in benchmark.files if (path := find_local_file(data_dir, file))]
        if len(paths) < len(benchmark.files):
            alternative = f" Or omit {option} to download it." if benchmark.urls else ""
            raise InputError(f"{benchmark.name} is not in {data_dir}, which must contain {required_files}{alternative}")
        return paths
    correction = f"Set {option} to a directory that contains {required_files}"
    if not benchmark.urls:
        raise InputError(f"{benchmark.name} has no download URL. {correction}")
    try:
        return _download_files(benchmark)
    except (OSError, HTTPError) as error:
        raise InputError(f"{benchmark.name} could not be downloaded ({type(error).__name__}). {correction}") from error


def _download_files(benchmark: Benchmark) -> list[Path]:
    """Download the files that are not cached. A cached file causes no request."""
    if benchmark.urls == "hub":
        return [_download_hub_file(file) for file in benchmark.files]
    # With an ETag in the cache key, every call would need a request.
    manager = DownloadManager(download_config=DownloadConfig(use_etag=False))
    return [Path(path) for path in manager.download_and_extract(list(benchmark.urls))]


def _download_hub_file(file: str) -> Path:
    cached = try_to_load_from_cache(HUB_REPO, file, repo_type="dataset")
    return Path(cached if isinstance(cached, str) else hf_hub_download(HUB_REPO, file, repo_type="dataset"))
