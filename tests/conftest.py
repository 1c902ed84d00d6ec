import gc

import pytest

import hf_ts.training.trainer  # noqa: F401
from hf_ts.cli.main import main

# `Trainer` collects garbage at every run, and scanning the imported modules would take longer than a tiny run.
gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise Triton reports its frozen objects as leaks at exit.


@pytest.fixture
def command(capsys):
    """Return a function that runs `hf-ts` in this process and returns its exit status, stdout and stderr."""

    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, *capsys.readouterr()

    return run_command
