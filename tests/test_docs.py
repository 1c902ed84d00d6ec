"""The manual's examples run, its commands parse, and its links resolve."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typer

from hf_ts.cli.main import COMMANDS, build_app, load_commands

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("model_cards/*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def get_relative_name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page, "python")], ids=get_relative_name)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    days = pd.date_range("2024-01-01", periods=140).strftime("%Y-%m-%d")
    sales = np.random.default_rng(0).poisson(40 + 10 * (np.arange(420) % 7))
    stores = np.repeat(["north", "south", "west"], 140)
    pd.DataFrame({"store": stores, "date": np.tile(days, 3), "sales": sales}).to_csv("sales.csv", index=False)
    exec(compile("\n".join(find_code_blocks(page, "python")), get_relative_name(page), "exec"), {})


def test_shell_examples_use_options_that_exist():
    commands = typer.main.get_command(build_app(load_commands(COMMANDS))).commands
    text = "\n".join(block.replace("\\\n", " ") for page in PAGES for block in find_code_blocks(page, "sh|bash"))
    lines = re.findall(r"^(?:\S*/)?hf-ts ([a-z].*)$", text, flags=re.MULTILINE)
    assert len(lines) > len(COMMANDS)
    for line in lines:
        name, *arguments = shlex.split(line.split(" > ")[0], comments=True)
        commands[name].make_context(name, arguments)


@pytest.mark.parametrize("page", PAGES, ids=get_relative_name)
def test_links_within_the_repository_resolve(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
