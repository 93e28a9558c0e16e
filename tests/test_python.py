"""The Python interface, variants of the model, and the layout that students and installers see."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import CHEETAH, ROOT, TINY, TINY_SETTINGS, new_agent
from pytest import approx

import acbvae
import govern
from train import train
from traverse import traverse

TOP = ["acbvae", "compare", "dsprites_env", "envs", "govern", "train", "traverse"]
BACKWARDS = """
import acbvae, torch

class Backwards(acbvae.Agent):
    def __init__(self, *parts):
        super().__init__(*parts)
        self.gain = torch.nn.Parameter(torch.ones(()))

    def condition(self, z, a):
        return z - self.gain * acbvae.map_action(a, self.n)
"""


def test_python_and_the_commands_agree_and_python_writes_nothing(cli):
    before = torch.get_rng_state(), torch.get_num_threads()
    agent = train("toy:Point-v0", seed=np.int64(1), **TINY_SETTINGS | {"steps": 3.2e1})
    report = traverse(agent)
    assert not [*Path().iterdir()] and not agent.training
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == torch.get_num_threads()
    cli(f"train --env toy:Point-v0 {TINY} --seed 1")
    cli("traverse ckpt.pt --env toy:Point-v0")
    written = json.loads(Path("ckpt_traverse/results.json").read_text())
    assert {key: written[key] for key in report.results} == report.results
    assert report.figures["heatmap.png"] == Path("ckpt_traverse/heatmap.png").read_bytes()


def test_a_report_shows_itself_once_in_a_notebook_cell(monkeypatch):
    shell, shown = SimpleNamespace(kernel=True, execution_count=1), []
    report = traverse(train("toy:Point-v0", algo="random", **TINY_SETTINGS))
    assert report.figures  # plotted now, because matplotlib would ask more of this stub for IPython
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=lambda x, raw: shown.append(x)))
    for shell.execution_count in (1, 1, 2):
        report._ipython_display_()
    assert [x["text/html"].count("<img") for x in shown] == [len(report.figures)] * 2


def test_factory_provides_keywords_and_wrappers(cli):
    def make():
        return gym.wrappers.TransformReward(
            gym.make("toy:Endless-v0", disable_env_checker=True, length=4), lambda r: 10 * r
        )

    assert traverse(train(make, out="a.pt", **TINY_SETTINGS)).results["return"] == 40
    assert "came from a function" in cli("traverse a.pt", fails=True)
    train(make, out="a.pt", resume=True, steps=48)
    assert traverse("a.pt", env=make).results["return"] == 40
    assert (
        train(lambda: gym.make("Hopper-v5"), steps=1, num_envs=1).settings.gamma
        == new_agent("Hopper-v5").settings.gamma
    )


@pytest.mark.parametrize(
    ("env", "keywords", "message"),
    [
        ("CartPole-v1", {"betta": 1}, "no setting called 'betta'"),
        ("CartPole-v1", {"steps": 1.5}, "--steps"),
        ("CartPole-v1", {"model": dict}, "not a subclass"),
        ("CartPole-v1", {"resume": True}, "needs out="),
        (gym.Env(), {}, "a function that makes"),
        (dict, {}, "one Gymnasium environment"),
    ],
)
def test_mistakes_in_python_name_their_cause(env, keywords, message):
    with pytest.raises(ValueError, match=message):
        train(env, **keywords)


def test_concat_gives_the_decoder_z_and_then_a():
    agent, seen = new_agent("toy:Point-v0", model="concat", action_scale=1.0).eval(), []
    agent.decoder.register_forward_pre_hook(lambda _, x: seen.append(x[0][0].tolist()))
    obs, action = np.full((1, 3), 1000.0), np.array([[0.5, -0.25]])
    agent.predict(obs, action)
    govern.predict_steered_state(agent, obs, np.array([7.0, 8.0] + [np.nan] * (agent.n - 2)))
    mu = agent.encode(obs)[0][0].tolist()
    assert seen == [[*mu, 1, -0.5], approx([7, 8, *mu[2:], *agent.action_codec.to_vector(agent.act(obs))[0].tolist()])]


def test_all_commands_use_a_subclass_and_pretrained_agents_still_load(cli):
    cheetah = acbvae.load(CHEETAH).predict(np.ones((1, 17)), np.ones((1, 6)))
    Path("backwards.py").write_text(BACKWARDS)
    flags = "--env toy:Point-v0 --model backwards:Backwards"
    assert cli(f"train {flags} --steps 15000").strip().endswith(flags)
    assert "--model" in cli("traverse ckpt.pt --env toy:Point-v0", fails=True)
    cli(f"traverse ckpt.pt {flags}")
    errors = json.loads(Path("ckpt_traverse/results.json").read_text())["random_action_error"]
    assert errors["model"] < 0.25 * errors["copy_state"]
    cli(f"govern ckpt.pt {flags} --set mu1=1")
    cli("compare ckpt.pt")
    agent = acbvae.load("ckpt.pt", model=sys.modules.pop("backwards").Backwards)
    mu = agent.encode(np.full((1, 3), 1000.0))[0]
    assert agent.decode(mu + np.eye(agent.n)[0])[0, 0] < agent.decode(mu)[0, 0] - 0.2  # action 1 moves it up
    assert agent.gain != 1 and acbvae.load(CHEETAH).predict(np.ones((1, 17)), np.ones((1, 6))) == approx(cheetah)


def test_edited_condition_changes_training_and_older_checkpoint_warns(cli, monkeypatch):
    train("toy:Point-v0", out="before.pt", **TINY_SETTINGS)
    monkeypatch.setattr(acbvae.Agent, "condition", lambda self, z, a: z - acbvae.map_action(a, self.n))
    with pytest.warns(match="code has changed"):
        acbvae.load("before.pt")
    monkeypatch.setattr(acbvae.Agent, "condition", lambda self, z, a: torch.cat([a, z], dim=1))
    errors = traverse(train("toy:Point-v0", steps=15_000)).results["random_action_error"]
    assert errors["model"] < 0.25 * errors["copy_state"]
    with pytest.raises(ValueError, match=r"decoder.layers.0.weight is \(96, 4\) in the file and \(96, 6\) in"):
        acbvae.load("before.pt")


def test_inference_runs_in_eval_mode():
    agent, obs = new_agent("toy:Point-v0"), np.ones((9, 3))
    agent.encoder.features.append(torch.nn.Dropout(0.5))
    assert np.array_equal(agent.encode(obs), agent.encode(obs)) and agent.training


def test_the_installed_commands_work_beside_a_students_own_modules(tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "experiments", "pretrained", "tests", "peers"))
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    shutil.unpack_archive(next((source / "dist").glob("*.whl")), site, "zip")
    assert sorted(path.stem for path in site.glob("*.py")) == TOP
    work.mkdir()
    for name in ("settings", "networks", "spaces"):
        (work / f"{name}.py").write_text("raise SystemExit('not ours')")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(work), str(site)])}
    environment.pop("UV_RUN_RECURSION_DEPTH", None)
    lines = [f"train --env CartPole-v1 {TINY}", "traverse ckpt.pt", "govern ckpt.pt --set mu1=1", "compare ckpt.pt"]
    script = (  # what the installer's launchers do, but in one process
        "import sys; from importlib.metadata import distribution\n"
        "for line in sys.argv[1:]:\n"
        "    sys.argv = f'acbvae-{line}'.split()\n"
        "    distribution('acbvae').entry_points[sys.argv[0]].load()()\n"
        "print(sys.modules['acbvae_kit'].__file__)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, *lines], cwd=work, env=environment, text=True)
    for expected in ("Next: acbvae-traverse ckpt.pt", "index.html", "Agreement", "comparison.png", str(site)):
        assert expected in output
