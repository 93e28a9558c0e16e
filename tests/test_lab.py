"""The lab: the notebook with the answers in docs/lab.md, its checks, its setup cell and the back-port."""

import ast
import re
import shutil
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import nbformat
import pytest
from conftest import ROOT
from nbclient import NotebookClient

from lab import backport

PAGE = (ROOT / "docs" / "lab.md").read_text(encoding="utf-8")
ANSWERS = dict(re.findall(r"^# exercise (\w+)\n(.+?)\n(?=\n|```)", PAGE, re.MULTILINE | re.DOTALL))
PLACEHOLDER = re.compile(r'( +)raise NotImplementedError\("exercise (\w+)"\)')
NOTEBOOK = nbformat.read(ROOT / "lab" / "lab.ipynb", as_version=4)
CODE_CELLS = [cell.source for cell in NOTEBOOK.cells if cell.cell_type == "code"]

# For speed, the reports evaluate fewer states, and the parts after the ablation train one seed instead of three.
SHRINK_EVALUATION = """
import functools
module = sys.modules["traverse"]
module.collect_evaluation_set = functools.partial(module.collect_evaluation_set, brief=True)
"""
ASSERT_RESULTS = """
ours, concat, no_action = (ablation_results[name] for name in ("action map", "concatenation", "no action"))
assert len(ours["disentanglement"]) == 3 and not any(a.settings.alignment for row in models.values() for a in row)
assert ours["disentanglement"].min() > 0.9 and ours["mapped correlation"].min() > 0.98, ours
assert max(concat["disentanglement"].mean(), no_action["disentanglement"].mean()) < 0.7, ablation_results
assert max(ours["prediction error"].max(), concat["prediction error"].max()) < no_action["prediction error"].min() / 3

kl, error = ([row[column].mean() for row in beta_results.values()] for column in ("KL", "prediction error"))
assert kl == sorted(kl, reverse=True) and error[1:] == sorted(error[1:]) and not beta_results["β = 3"]["active"].any()
controller, uniform = (confounding_results[name]["fidelity"] for name in ("controller data", "random data"))
assert controller.max() < -0.8 < 0.8 < uniform.min(), confounding_results
clamped_x, reached_x = (trajectories[name][-1, :, 0] for name in ("clamping", "reaching"))
assert predicted_x > 0.3 and (clamped_x < -5).all()
assert abs(reached_x - predicted_x).max() < 1 and (reached_x > 0.5).all()

for name in ("reparameterize", "map_action", "kl_divergence", "ac_loss", "total_loss"):
    original, globals()[name] = globals()[name], lambda *_: 1 / 0
    try:
        train_seeds(algo="ppo", steps=1)
        raise AssertionError(f"Training does not use the notebook's {name}.")
    except ZeroDivisionError:
        globals()[name] = original
"""


def insert_answers(source, answers):
    return PLACEHOLDER.sub(lambda match: textwrap.indent(answers[match[2]], match[1]), source)


def test_notebook_has_no_outputs_and_the_manual_has_every_answer():
    text = "\n".join(cell.source for cell in NOTEBOOK.cells)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in NOTEBOOK.cells)
    assert [number for _, number in PLACEHOLDER.findall(text)] == list(ANSWERS)
    assert re.findall(r"\*\*Question (\d+)\.", text) == re.findall(r"^(\d+)\. \*\*", PAGE, re.MULTILINE)


def test_notebook_runs_and_supports_its_conclusions():
    sources = [insert_answers(source, ANSWERS) for source in CODE_CELLS]
    sources.insert(2, SHRINK_EVALUATION)
    sources.insert(1 + next(i for i, source in enumerate(sources) if source.startswith("SEEDS")), "SEEDS = SEEDS[:1]")
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, [*sources, ASSERT_RESULTS])])
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": ROOT / "lab"}}).execute()
    assert sum("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.outputs) == 6


# ---------------------------------------------------------------------------------------------
# The checks


def run_exercises(number, old, new):
    """Run the imports and the exercises, with `old` replaced in one answer. Return the failing cell and its error."""
    assert old in ANSWERS[number]
    answers, namespace = ANSWERS | {number: ANSWERS[number].replace(old, new)}, {}
    for source in [CODE_CELLS[1], *filter(PLACEHOLDER.search, CODE_CELLS)]:
        try:
            exec(insert_answers(source, answers), namespace)
        except (AssertionError, RuntimeError) as error:
            return source, error
    return None, None


@pytest.mark.parametrize(
    ("number", "old", "new"),
    [
        ("1", "sigma *", "sigma**2 *"),
        ("1", "sigma *", "sigma.detach() *"),
        ("1", "mu +", "mu.detach() +"),
        ("1", "* epsilon", "* epsilon[0]"),
        ("2", "dim=1)", "dim=1).roll(1, 1)"),
        ("2", "n - a.shape[1]", "n - 2"),
        ("2", "n - a.shape[1]", "3"),
        ("3a", "z +", "z -"),
        ("3a", "z +", "z.detach() +"),
        ("3a", "self.n", "3"),
        ("3b", "if self.training", "if False"),
        ("3b", "if self.training", "if True"),
        ("3b", "randn_like", "rand_like"),
        ("3b", "randn_like(mu)", "randn(len(mu), 1)"),
        ("3b", "randn_like(mu)", "randn(self.n)"),
        ("3b", "self.condition(z, a)", "z + map_action(a, self.n)"),
        ("3b", "condition(z, a)", "condition(z.detach(), a)"),
        ("3b", "condition(z, a)))", "condition(z, a)).detach())"),
        ("3b", "reparameterize(mu, sigma,", "reparameterize(mu, sigma.detach(),"),
        ("3b", "reparameterize(mu, sigma, torch.randn_like(mu))", "torch.normal(mu, sigma)"),
        ("3b", "Prediction(mu, sigma,", "Prediction(mu.detach(), sigma,"),
        ("3b", "Prediction(mu, sigma,", "Prediction(mu, sigma.detach(),"),
        ("4", "sigma.log()", "0.5 * sigma.log()"),
        ("4", "sigma.log()", "sigma.detach().log()"),
        ("4", "mu**2", "mu.detach()**2"),
        ("4", "return", "mu, sigma = mu.detach(), sigma.detach()\nreturn"),
        ("5", ".sum(1).mean()", ".mean()"),
        ("5", ".sum(1).mean()", ".sum() / 2"),
        ("5", "kl.sum()", "kl.mean()"),
        ("5", "kl.sum()", "kl.sum().item()"),
        ("5", "prediction.sigma", "prediction.sigma.detach()"),
        ("5", "prediction.next_s", "prediction.next_s.detach()"),
        ("5", "beta *", "4 *"),
        ("6", "policy_loss + alpha *", "alpha * policy_loss +"),
        ("6", "vae_loss", "vae_loss.detach()"),
        ("6", "policy_loss", "policy_loss.item()"),
        ("6", "alpha", "0.25"),
        ("7a", "[z, a]", "[a, z]"),
        ("7a", "[z, a]", "[z.detach(), a]"),
        ("7a", "[z, a]", "[z, a[:, :2]]"),
        ("7b", "z", "z + map_action(a, self.n)"),
        ("7b", "z", "z.detach()"),
        ("8", "mean(0)", "sum(0)"),
        ("8", "mean(0)", "sum(0) / 2"),
        ("8", "0.05", "0.1"),
        ("9", "np.isnan(clamp_values)", "np.isnan(clamp_values) | (clamp_values == 0)"),
        ("9", "np.isnan(clamp_values)", "np.arange(len(clamp_values)) == 0"),
        ("9", "return", "mu[:, 1:] = clamp_values[1:]\nreturn"),
    ],
)
def test_check_rejects_a_wrong_answer(number, old, new):
    failing_cell, error = run_exercises(number, old, new)
    assert f"exercise {number}" in failing_cell
    assert re.search("expected|must match the size", str(error))  # the latter is torch's own shape error


@pytest.mark.parametrize(
    ("number", "old", "new"),
    [
        ("2", ANSWERS["2"], "a_map = torch.zeros(len(a), n)\na_map[:, : a.shape[1]] = a.detach()\nreturn a_map"),
        ("3b", "reparameterize(mu, sigma, torch.randn_like(mu))", "torch.distributions.Normal(mu, sigma).rsample()"),
        ("4", "sigma.log()", "0.5 * sigma.square().log()"),
        ("5", "reconstruction, kl", "reconstruction.detach(), kl.detach()"),
        ("8", "int(", "("),
    ],
)
def test_check_accepts_an_equivalent_answer(number, old, new):
    assert run_exercises(number, old, new) == (None, None)


# ---------------------------------------------------------------------------------------------
# The setup cell and the back-port

PYTHON_314_SOURCE = '''"""A docstring."""
def parse(text: Undefined):
    try:
        return int(text)
    except TypeError, ValueError:  # a comment: with a colon
        return None
'''


@pytest.fixture
def project(tmp_path):
    """A minimal copy of the project, in Python 3.14 syntax."""
    (root := tmp_path / "project" / "lab").mkdir(parents=True)
    shutil.copy(ROOT / "lab" / "backport.py", root)
    shutil.copy(ROOT / "pyproject.toml", root.parent)
    (root.parent / "acbvae.py").write_text(PYTHON_314_SOURCE)
    return root.parent


def run_setup_cell(monkeypatch, directory, version, repository=""):
    """Run the first cell in `directory` as Python `version`. Return its ROOT and the arguments of its pip calls."""
    pip_calls, run = [], subprocess.run
    source = CODE_CELLS[0].replace('REPOSITORY = ""', f"REPOSITORY = {repository!r}")
    with monkeypatch.context() as patch:
        patch.chdir(directory)
        patch.setattr(sys, "path", sys.path.copy())
        patch.setattr(
            subprocess, "run", lambda x, check: pip_calls.append(x[5:]) if "pip" in x else run(x, check=check)
        )
        exec(source.replace("sys.version_info", repr(version)), {})
        return Path(sys.path[0]), pip_calls


@pytest.mark.parametrize("subdirectory", ["", "lab"])
def test_setup_cell_never_modifies_a_clone(project, monkeypatch, subdirectory):
    assert run_setup_cell(monkeypatch, project / subdirectory, (3, 14)) == (project, [])
    with pytest.raises(RuntimeError, match="uv run --group lab"):
        run_setup_cell(monkeypatch, project / subdirectory, (3, 12))
    assert (project / "acbvae.py").read_text() == PYTHON_314_SOURCE


@pytest.mark.parametrize(("method", "version"), [("zip", (3, 12)), ("zip", (3, 14)), ("git", (3, 12))])
def test_setup_cell_fetches_the_code_and_backports_it_if_needed(project, tmp_path, monkeypatch, method, version):
    (hosted := tmp_path / "hosted").mkdir()
    with pytest.raises(FileNotFoundError, match="REPOSITORY"):
        run_setup_cell(monkeypatch, hosted, version)
    if method == "zip":
        shutil.make_archive(hosted / "acbvae", "zip", tmp_path, "project")
    elif not shutil.which("git"):
        pytest.skip("git is not installed")
    else:
        for command in ("init -q", "add .", "-c user.name=a -c user.email=a@b -c commit.gpgsign=false commit -qm a"):
            subprocess.run(["git", *command.split()], cwd=project, check=True)
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    for _ in range(2):  # the second run is as after a restart
        root, (names,) = run_setup_cell(monkeypatch, hosted, version, project.as_uri() if method == "git" else "")
        assert "torch" in names and len(names) == len(dependencies) and not re.search("[=<>]", "".join(names))
        expected = PYTHON_314_SOURCE if version == (3, 14) else backport.backport_source(PYTHON_314_SOURCE)
        assert root.is_relative_to(hosted) and (root / "acbvae.py").read_text() == expected
    assert (project / "acbvae.py").read_text() == PYTHON_314_SOURCE


def test_backport_keeps_the_docstring_and_the_behavior():
    source, namespace = backport.backport_source(PYTHON_314_SOURCE), {}
    exec(compile(ast.parse(source, feature_version=(3, 12)), "<source>", "exec"), namespace)
    assert namespace["__doc__"] == "A docstring." and namespace["parse"].__annotations__ == {"text": "Undefined"}
    assert [namespace["parse"](text) for text in ("3", "x", None)] == [3, None, None]
    assert backport.backport_source(source) == source


def test_backport_changes_nothing_in_a_checkout_or_after_a_syntax_error(project):
    (project / "lab" / "template.py").write_text('t"a t-string"\n')
    with pytest.raises(SyntaxError):
        backport.backport_directory(project)
    (project / ".git").mkdir()
    with pytest.raises(ValueError, match="Git checkout"):
        backport.backport_directory(project)
    assert (project / "acbvae.py").read_text() == PYTHON_314_SOURCE


def test_project_and_notebook_use_only_syntax_that_can_be_backported():
    for path in [*ROOT.glob("*.py"), *ROOT.glob("acbvae_kit/**/*.py"), *ROOT.glob("lab/*.py")]:
        backport.backport_source(path.read_text(encoding="utf-8"), str(path))
    for source in [*CODE_CELLS, (ROOT / "lab" / "backport.py").read_text(encoding="utf-8")]:
        ast.parse(source, feature_version=(3, 12))  # these run before, or without, the back-port
