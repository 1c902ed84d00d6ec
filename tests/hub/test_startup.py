"""What importing the package and starting the command do."""

import subprocess
import sys
from importlib.metadata import version

import pytest

import hf_ts
from hf_ts.cli.main import COMMANDS

NUMERICAL_LIBRARIES = {"torch", "transformers", "pandas", "numpy", "pyarrow"}
# What pip installs for `[project.scripts]`.
CONSOLE_SCRIPT = "from hf_ts.cli.main import main\nmain()\n"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["-m", "hf_ts", "--help"], 0, COMMANDS[-1]),
        (["hf-ts", "forecast", "--help"], 0, "--horizon"),
        (["hf-ts", "forecast", "sales.csv", "--horizn", "3"], 2, "--horizn"),
        (["hf-ts", "forecast", "absent.csv", "--horizon", "3"], 2, "no such file: 'absent.csv'"),
        (["hf-ts", "detect", "hf-ts", "--train", "absent"], 2, "no such file: 'absent'"),
    ],
)
def test_help_and_usage_errors_import_no_numerical_library(tmp_path, arguments, status, message):
    (tmp_path / "hf-ts").write_text(CONSOLE_SCRIPT)
    run = subprocess.run([sys.executable, "-X", "importtime", *arguments], cwd=tmp_path, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines() if line.startswith("import time:")}
    assert "typer" in imported and not imported & NUMERICAL_LIBRARIES
    assert run.returncode == status and message in run.stdout + run.stderr


def test_the_public_names_are_listed_and_importable():
    assert hf_ts.__version__ == version("hf_ts")
    assert set(hf_ts.__all__) <= set(dir(hf_ts))
    assert [getattr(hf_ts, name).__name__ for name in hf_ts.__all__] == hf_ts.__all__
