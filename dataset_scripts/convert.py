"""Convert a benchmark to a Parquet dataset with a card.

python dataset_scripts/convert.py ETTh1 converted --data-dir data
python -c "import datasets; print(datasets.load_dataset('converted/ETTh1'))"
"""

import argparse
from pathlib import Path

from hf_ts.benchmarks.catalog import find_benchmarks
from hf_ts.benchmarks.export import export_benchmark
from hf_ts.errors import InputError, use_command_flags


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", help="a dataset or a group that `hf-ts benchmark list` names")
    parser.add_argument("output", type=Path, help="each dataset becomes a subdirectory of this directory")
    parser.add_argument("--data-dir", type=Path, help="read the published files from here instead of downloading them")
    arguments = parser.parse_args()
    try:
        with use_command_flags({"data_dir": "--data-dir"}):
            for benchmark in find_benchmarks(arguments.name, arguments.data_dir):
                export_benchmark(benchmark, arguments.output / benchmark.name, arguments.data_dir)
                print(arguments.output / benchmark.name)
    except InputError as error:
        parser.exit(2, f"Error: {error}\n")


if __name__ == "__main__":
    main()
