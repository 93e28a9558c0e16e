"""The manual's Python examples run, its commands parse, and its links resolve."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT

import train
from acbvae_kit import cli as cli_module

PAGES = {page.name: page for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}
TEXTS = {name: page.read_text(encoding="utf-8") for name, page in PAGES.items()}
EXAMPLES = {name: code for name, text in TEXTS.items() if (code := re.findall(r"```python\n(.*?)```", text, re.DOTALL))}


@pytest.mark.parametrize("name", sorted(EXAMPLES.keys() - {"compare.md"}))
def test_python_examples_run(cli, monkeypatch, tmp_path, name):
    def train_briefly(*args, original=train.train, **settings):
        return original(*args, **settings | {"steps": 1, "epochs": 1})

    if name != "tutorial.md":  # its examples assert what the agent has learned
        monkeypatch.setattr(train, "train", train_briefly)
    shutil.copytree(ROOT / "pretrained", "pretrained")
    (tmp_path / "example.py").write_text("\n".join(EXAMPLES[name]), encoding="utf-8")
    runpy.run_path(str(tmp_path / "example.py"), run_name="__main__")


def test_ablation_recipe_runs_in_a_process_pool(tmp_path):
    (recipe,) = EXAMPLES["compare.md"]
    code = recipe.replace("steps=20_000", "steps=1, epochs=1").replace("(1, 2, 3)", "(1,)")
    (tmp_path / "recipe.py").write_text(code, encoding="utf-8")
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "recipe.py"], cwd=tmp_path, env=variables, check=True, timeout=600)
    header, *rows = (line for line in (tmp_path / "table.tex").read_text().splitlines() if "&" in line)
    assert "fidelity" in header and [row.split(" & ")[0] for row in rows] == ["beta=0.001", "beta=1.0"]
    assert len([line for line in recipe.splitlines() if line]) <= 10


def test_documented_commands_parse(monkeypatch):
    pattern = r"^(?:python|(?:pip install uv && )?uv run(?: --no-sync)?) (train|traverse|govern|compare)\.py ([^#\n]*)"
    commands = [command for text in TEXTS.values() for command in re.findall(pattern, text, re.MULTILINE)]
    parsed = []
    monkeypatch.setattr(cli_module, "run_script", lambda function, parser: parsed.append(parser.parse_args()))
    for script, arguments in commands:
        if "--model mine:" not in arguments:  # test_extensions.py runs those
            monkeypatch.setattr(sys, "argv", [script, *shlex.split(arguments)])
            __import__(script).main()
    assert len(parsed) > 20


def test_links_and_anchors_resolve():
    links = [(name, link) for name, text in TEXTS.items() for link in re.findall(r'(?:\]\(|src=")([^)":]+)[)"]', text)]
    assert len(links) > 30
    for name, link in links:
        path, _, anchor = link.partition("#")
        target = PAGES[name].parent / path if path else PAGES[name]
        assert target.exists(), f"{name}: {link}"
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings], f"{name}: {link}"
