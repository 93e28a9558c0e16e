"""govern.py: clamping, reaching, schedule files, search, the live window and the pretrained schedules."""

import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import matplotlib
import numpy as np
import pytest
import torch
import toy
from conftest import CHEETAH, ROOT, TINY, new_agent
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pytest import approx

import acbvae
import envs
import govern
import train
from acbvae_kit.data import sources
from acbvae_kit.env import registry
from acbvae_kit.errors import UserError
from acbvae_kit.evaluation import rollouts
from acbvae_kit.rendering.mujoco_renderer import MujocoRenderer
from acbvae_kit.rendering.state_renderer import StateRenderer
from acbvae_kit.steering import goals, live, schedules, search, videos

NAN = np.nan
POINT = "toy:Point-v0"
GOVERN_POINT = f"govern ckpt.pt --env {POINT}"
SPRITES = ROOT / "pretrained" / "DSpritesColor-v0.pt"


@pytest.fixture(scope="module")
def point_agent():
    """An untrained agent with m = 2 and n = 4. Tests must not modify it."""
    return new_agent(POINT, latents=4)


@pytest.fixture
def skip_figures(monkeypatch):
    monkeypatch.setattr(videos, "render_comparison", lambda *_: {})
    monkeypatch.setattr(videos, "render_sweep", lambda *_: {})
    monkeypatch.setattr(videos, "plot_sweep_actions", lambda *_: b"")
    monkeypatch.setattr(StateRenderer, "render_frame", lambda *_: np.zeros((1, 1, 3), np.uint8))


def record_policy_inputs(agent):
    """Return a list that receives the first row of every μ passed to the policy."""
    inputs, act_from = [], agent.act_from
    agent.act_from = lambda mu, sigma, sample=False: inputs.append(mu[0].copy()) or act_from(mu, sigma, sample)
    return inputs


def read_results(directory="ckpt_govern"):
    return json.loads(Path(directory, "results.json").read_text())


def write_schedule(path, agent, mode):
    path.write_text(schedules.format_schedule(np.array([[1.0] + [NAN] * (agent.n - 1)] * 9), agent, mode == "reach"))
    return path


# ---------------------------------------------------------------------------------------------
# Clamping


def test_clamp_latents_replaces_only_non_nan_entries():
    mu = np.array([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
    assert govern.clamp_latents(mu, np.array([NAN, 0, -5])).tolist() == [[1, 0, -5], [4, 0, -5]]
    assert mu[0].tolist() == [1, 2, 3]


def test_steered_policy_follows_the_schedule_and_is_then_unsteered(tmp_path):
    agent, obs = new_agent(POINT, latents=4), np.ones((1, 3))
    (tmp_path / "s.json").write_text('[{"steps": 2, "mu1": 3.0, "mu4": -5}, {"steps": 1}, {"steps": 1, "mu2": 0}]')
    inputs = record_policy_inputs(agent)
    policy = govern.make_steered_policy(agent, *schedules.load_schedule(tmp_path / "s.json", agent))
    for _ in range(5):
        policy(obs)
    a, b, c, d = agent.encode(obs)[0][0]
    assert np.array_equal(inputs, [[3, b, c, -5], [3, b, c, -5], [a, b, c, d], [a, 0, c, d], [a, b, c, d]])


@pytest.mark.parametrize(("model", "expected_action"), [("ac-beta-vae", [0, -0.4]), ("concat", [0.6, -0.4])])
def test_prediction_zeroes_the_action_of_a_clamped_latent_only_if_it_is_mapped(model, expected_action):
    agent, obs = new_agent(POINT, latents=4, model=model), np.full((1, 3), 1000.0)
    agent.act_from = lambda *_: np.array([[0.3, -0.2]])  # the action bound is 0.5, so a = [0.6, −0.4]
    z = agent.encode(obs)[0]
    z[0, 0] = 3
    predicted = govern.predict_steered_state(agent, obs, np.array([3, NAN, NAN, NAN]))
    np.testing.assert_allclose(predicted, agent.decode(z, np.array([expected_action])), rtol=0, atol=1e-5)


def test_sweep_zeroes_the_other_mapped_latents_and_leaves_unmapped_ones_unclamped(cli, monkeypatch):
    cli(f"train --env {POINT} {TINY}")
    agent = acbvae.load("ckpt.pt")
    inputs = record_policy_inputs(agent)
    monkeypatch.setattr(govern, "predict_steered_state", lambda agent, obs, clamp_values: obs)
    monkeypatch.setattr(acbvae, "load", lambda *_: agent)
    cli(f"{GOVERN_POINT} --sweep")
    values = [-5, -2.5, 0, 2.5, 5]
    inputs = inputs[-2 * 5 * govern.SWEEP_STEPS :]  # the unsteered episodes come first
    assert {tuple(mu[:2]) for mu in inputs} == {(x, 0) for x in values} | {(0, x) for x in values}
    assert np.std(inputs, axis=0)[2:].min() > 0
    assert np.shape(read_results()["sweep"]["mu2"]["mean_action"]) == (5, 2)
    assert Image.open("ckpt_govern/sweep_mu2.gif").n_frames > 10


def test_set_reports_the_steered_and_the_unsteered_agent(cli, skip_figures):
    cli("govern", CHEETAH, "--out", "out", "--set", *(f"mu{i + 1}=0" for i in range(acbvae.load(CHEETAH).n)))
    unsteered, steered = read_results("out")["free"], read_results("out")["governed"]
    assert unsteered["return"] > 5000 > 1000 > steered["return"]
    assert unsteered["speed"] > 3 > steered["speed"] and 0.4 < unsteered["height"] < 0.8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--set mu1", "mu1=3"),
        ("--set mu1=inf", "must be a number"),
        ("--search fly", "backflip"),
        ("--search stop --using mu99", "no latent"),
        ("--search stop --using mu7 --reach", "No action moves mu7"),
        ("--search stop --rounds 0", "--rounds must be at least 1"),
        ("--sweep --rounds 3", "options of --search"),
        ("--sweep --live", "not allowed"),
        ("--schedule missing.json", "missing.json"),
        ("--live", "needs a display"),
    ],
)
def test_invalid_flags_are_rejected(cli, flags, message):
    matplotlib.use("agg")
    assert message in cli("govern", CHEETAH, *flags.split(), fails=True)


# ---------------------------------------------------------------------------------------------
# Schedule files


@given(st.lists(st.lists(st.sampled_from([NAN, -5.0, 0.25]), min_size=4, max_size=4), min_size=1), st.booleans())
def test_schedule_round_trip(tmp_path_factory, point_agent, rows, reach):
    path = tmp_path_factory.getbasetemp() / "saved.json"
    path.write_text(schedules.format_schedule(np.array(rows), point_agent, reach))
    schedule, loaded_reach = schedules.load_schedule(path, point_agent)
    assert np.array_equal(schedule, rows, equal_nan=True) and loaded_reach == reach


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("reach", [False, True])
def test_plain_list_takes_its_mode_from_the_flag_in_any_encoding(tmp_path, point_agent, encoding, reach):
    (tmp_path / "s.json").write_bytes('[\r\n\t{"mu2": 1, "steps": 1.0}\r\n]\r\n'.encode(encoding))
    schedule, loaded_reach = schedules.load_schedule(tmp_path / "s.json", point_agent, reach)
    assert np.array_equal(schedule, [[NAN, 1, NAN, NAN]], equal_nan=True) and loaded_reach == reach


INVALID_ENTRIES = [
    ('{"mu1": 3}', 'entry 2: needs "steps"'),
    ("[3]", 'entry 2: needs "steps"'),
    ('{"steps": 0}', 'entry 2: "steps" must be'),
    ('{"steps": 1.5}', 'entry 2: "steps" must be'),
    ('{"steps": true}', 'entry 2: "steps" must be'),
    ('{"steps": 1e12}', "entry 2: the schedule exceeds"),
    ('{"steps": 1, "mu0": 1}', "entry 2: there is no latent 'mu0'"),
    ('{"steps": 1, "mu5": 1}', "mu1 to mu4"),
    ('{"steps": 1, "mu1": "3"}', "entry 2: mu1 must be a number"),
    ('{"steps": 1, "mu1": NaN}', "entry 2: mu1 must be a number"),
    ('{"steps": 1, "mu1": 1, "mu1": 2}', "entry 2: mu1 is given twice"),
    ('{"steps": 1,}', "line 1"),
]
INVALID_FILES = [
    ('{"entries": [{"steps": 1}]}', '"mode" must be "clamp" or "reach"'),
    ('{"mode": "hold", "entries": [{"steps": 1}]}', '"mode" must be "clamp" or "reach"'),
    ('{"mode": ["reach"], "entries": [{"steps": 1}]}', '"mode" must be "clamp" or "reach"'),
    ('{"mdoe": "reach", "entries": [{"steps": 1}]}', "mdoe"),
    ('{"mode": "reach", "mode": "clamp", "entries": [{"steps": 1}]}', "once each"),
    ('{"mode": "reach"}', "must hold a list of entries"),
    ("[]", "must hold a list of entries"),
    *((f'[{{"steps": 1}}, {entry}]', message) for entry, message in INVALID_ENTRIES),
]


@pytest.mark.parametrize(("content", "message"), INVALID_FILES)
def test_invalid_schedule_is_rejected(tmp_path, point_agent, content, message):
    (tmp_path / "s.json").write_text(content)
    with pytest.raises(UserError, match=message):
        schedules.load_schedule(tmp_path / "s.json", point_agent)


def test_recorded_mode_is_used_and_a_conflicting_flag_is_rejected(cli, skip_figures):
    cli(f"train --env {POINT} {TINY}")
    agent, returns = acbvae.load("ckpt.pt"), {}
    write_schedule(Path("reach.json"), agent, "reach")
    write_schedule(Path("clamp.json"), agent, "clamp")
    Path("list.json").write_text('[{"steps": 9, "mu1": 1}]')
    assert "Remove --reach" in cli(f"{GOVERN_POINT} --schedule clamp.json --reach", fails=True)
    assert not Path("ckpt_govern").exists()
    for flags in ("reach.json", "reach.json --reach", "list.json --reach", "clamp.json", "list.json"):
        cli(f"{GOVERN_POINT} --schedule {flags}")
        assert read_results()["inputs"]["reach"] == ("reach" in flags)
        returns[flags] = read_results()["governed"]["return"]
    assert returns["reach.json"] == returns["reach.json --reach"] == returns["list.json --reach"]
    assert returns["clamp.json"] == returns["list.json"] != returns["reach.json"]


def test_schedule_of_another_agent_is_rejected_with_the_hash_to_use(tmp_path, point_agent):
    path, other = write_schedule(tmp_path / "s.json", point_agent, "clamp"), new_agent(POINT, latents=4)
    other.load_state_dict(point_agent.state_dict())
    assert len(schedules.load_schedule(path, other)[0]) == 9
    with torch.no_grad():
        next(other.policy.parameters()).view(-1)[0] += 1e-3
    with pytest.raises(UserError, match=f'another agent.*"{schedules.hash_agent(other)}"'):
        schedules.load_schedule(path, other)


def test_agent_hash_survives_migration_and_removal_of_the_optimizer_state(tmp_path):
    (path,) = (ROOT / "tests").rglob("format3/Hopper.pt")
    contents = torch.load(path)
    del contents["optimiser"]
    torch.save(contents, tmp_path / "stripped.pt")
    # Computed by the code that wrote format 3. If this changes, users' schedules stop matching their agents.
    assert {schedules.hash_agent(acbvae.load(x)) for x in (path, tmp_path / "stripped.pt")} == {"98e80ba4d9bdfcbe"}


# ---------------------------------------------------------------------------------------------
# Search


def test_search_stops_the_cheetah_and_never_replaces_a_schedule(cli, skip_figures, monkeypatch):
    monkeypatch.setattr(govern, "evaluate_schedule", lambda *_: ({}, {}))
    monkeypatch.setattr(videos, "format_summary", lambda *_: "")
    Path("stop.json").write_text("mine")
    cli("govern --search stop --rounds 25 --out .", CHEETAH)
    assert read_results(".")["successes"] >= 40 and Path("stop.json").read_text() == "mine"
    schedule, reach = schedules.load_schedule(Path("stop-2.json"), acbvae.load(CHEETAH))
    assert len(schedule) == 100 and not reach


class RewardedAction(gym.Env):
    """The reward is the action, and the episode terminates after 5 steps."""

    observation_space = gym.spaces.Box(0, 5, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        self.step_count = 0
        return np.float32([0]), {}

    def step(self, action):
        self.step_count += 1
        return np.float32([self.step_count]), float(action[0]), self.step_count == 5, False, {}


@pytest.mark.parametrize(("steered_action", "expected_successes"), [(0.2, 0), (0.5, 0), (0.9, 50)])
def test_reward_goal_succeeds_only_above_the_unsteered_return(
    point_agent, monkeypatch, steered_action, expected_successes
):
    def make_policy(schedule):
        return lambda obs: np.full((len(obs), 1), steered_action if len(schedule) else 0.5, np.float32)

    monkeypatch.setattr(point_agent, "env", RewardedAction)
    results = search.validate_schedule(point_agent, make_policy, goals.GOALS["reward"], np.zeros((12, 4)), seed=0)
    # The score covers the first episode only, and its termination is not a failure.
    assert results == {"successes": expected_successes, "starts": 50, "score": approx(5 * steered_action)}


def test_robot_goal_is_rejected_in_another_environment(cli):
    cli(f"train --env {POINT} {TINY}")
    assert "supports only HalfCheetah" in cli(f"{GOVERN_POINT} --search backflip", fails=True)


def test_clearance_matches_the_simulator():
    robot, rng = MujocoRenderer(registry.make_env("HalfCheetah-v4")), np.random.default_rng(0)
    parts = [list(robot.geom_ids).index(robot.model.geom(name).id) for name in ("torso", "head")]
    for qpos in rng.uniform(-3, 3, (20, 9)):
        expected = robot.compute_segments(qpos)[parts, :, 1].min() - 0.046
        assert goals.compute_clearance(qpos[1], qpos[2]) == approx(expected, abs=2e-3)


# ---------------------------------------------------------------------------------------------
# The pretrained schedules


def test_backflip_lands_with_mapped_latents_only():
    """Checked independently of goals.py, from MuJoCo's contacts at every physics step."""
    agent = acbvae.load(CHEETAH)
    schedule, reach = schedules.load_schedule(ROOT / "pretrained" / "backflip.json", agent)
    assert not reach and np.isnan(schedule[:, agent.m :]).all() and np.nanmax(abs(schedule)) <= 5
    simulators = [registry.make_env("HalfCheetah-v4").unwrapped for _ in range(50)]
    obs = np.array([env.reset(seed=seed)[0] for seed, env in enumerate(simulators)])
    forbidden = {simulators[0].model.geom(name).id for name in ("torso", "head")}
    policy, touched = govern.make_steered_policy(agent, schedule), np.zeros(50, bool)
    for _ in range(len(schedule) + 40):
        for i, (env, action) in enumerate(zip(simulators, policy(obs), strict=True)):
            for _ in range(env.frame_skip):
                env.do_simulation(action, 1)
                touched[i] |= not forbidden.isdisjoint(env.data.contact.geom.flat)
            obs[i] = env.state_vector()[1:]
    assert (~touched & (abs(obs[:, 1] + 2 * np.pi) < 0.6)).sum() >= 45


def test_lift_schedule_keeps_the_back_leg_raised():
    agent = acbvae.load(CHEETAH)
    sources.reopen_source(agent)
    policy = govern.make_steered_policy(agent, *schedules.load_schedule(ROOT / "pretrained" / "lift.json", agent))
    recording, robot = rollouts.record_rollout(agent, policy, 5, 300, 0), StateRenderer(agent).robot
    leg = [list(robot.geom_ids).index(robot.model.geom(name).id) for name in ("bthigh", "bshin", "bfoot")]
    poses = recording.physics.reshape(5, 300, -1)[:, 40:, :9].reshape(-1, 9)
    assert min(robot.compute_segments(qpos)[leg, :, 1].min() for qpos in poses) > 0.3  # meters


def test_manual_quotes_the_entries_of_the_lift_schedule():
    entries = (ROOT / "pretrained" / "lift.json").read_text().splitlines()[1:-1]
    assert entries and "\n".join(entries) in (ROOT / "docs" / "steering.md").read_text(encoding="utf-8")


# ---------------------------------------------------------------------------------------------
# Reaching


def create_agent_at_origin(env, **flags):
    """Return an agent with μ = 0 and an action scale of ½, so that a target t requires a = 2t."""
    agent = new_agent(env, action_scale=0.5, **flags)
    agent.encode = lambda obs: (np.zeros((len(obs), agent.n)), np.ones((len(obs), agent.n)))
    return agent


@pytest.mark.parametrize(
    ("env", "target", "expected_action"),
    [
        ("Point", [0.25, -9], [0.25, -0.5]),  # a = ½ is half of the bound, 0.5
        ("Point", [NAN, 0.1], [0, 0.1]),
        ("Whole", [0.5, -0.2], [9, 3]),  # integers from 0 to 9
        ("Offset", [0.1, 0, 0.4], 1),  # the options are −1, 0 and 1
        ("Offset", [-1, NAN, -1], 0),
        ("Bits", [0.3, 0.2, -4, NAN], [[1, 0], [0, 0]]),
        ("Multi", [0, 1, -0.4, 0, 0, 1, 0, 1, 0, 0], [[1, -1], [7, 1]]),  # one-hot, signed, one-hot, one-hot
    ],
)
def test_reach_selects_the_nearest_legal_action(env, target, expected_action):
    agent = create_agent_at_origin(f"toy:{env}-v0", algo="random")
    np.testing.assert_allclose(agent.reach(np.zeros(1), target)[0], expected_action, atol=1e-6)


@pytest.mark.parametrize("name", toy.SPACES)
def test_reach_inverts_embed_action_and_defers_to_the_policy_without_a_target(name):
    agent, obs = create_agent_at_origin(f"toy:{name}-v0"), np.zeros(9)
    action = agent.action_codec.sample_uniform(9)
    np.testing.assert_allclose(agent.reach(obs, agent.embed_action(action).numpy()), action, atol=1e-4)
    np.testing.assert_allclose(agent.reach(obs, np.full(agent.m, NAN)), agent.act(obs), atol=1e-4)


def test_reach_takes_only_untargeted_action_elements_from_the_policy():
    agent = create_agent_at_origin(POINT)
    agent.act_from = lambda mu, sigma, sample: np.array([[0.3, 0.4]])
    assert agent.reach(np.zeros(1), [NAN, -0.1])[0] == approx([0.3, -0.1])
    with pytest.raises(ValueError, match="target of shape"):
        agent.reach(np.zeros(1), np.zeros(agent.n))


def test_model_without_mapped_latents_can_be_clamped_but_cannot_reach(cli, skip_figures):
    cli(f"train --env {POINT} {TINY} --model concat")
    for flags in ("--set mu1=1", "--sweep", "--search reward", "--live"):
        assert "Reaching needs mapped latents" in cli(f"{GOVERN_POINT} {flags} --reach", fails=True)
    assert "Agreement" in cli(f"{GOVERN_POINT} --set mu1=1")


def test_model_that_cannot_be_decoded_from_latents_is_rejected():
    class DifferenceAgent(acbvae.Agent):
        def get_target(self, s, next_s):
            return next_s - s

    with pytest.raises(UserError, match="cannot be decoded from z alone"):
        schedules.check_steerable(new_agent(POINT, model=DifferenceAgent), reach=False)


def test_model_without_a_policy_reaches_by_default(cli, monkeypatch):
    assert "No action moves mu5" in cli("govern", SPRITES, "--set", "mu5=1", fails=True)
    clamp_file = write_schedule(Path("clamp.json"), acbvae.load(SPRITES), "clamp")
    assert "can only reach" in cli("govern", SPRITES, "--schedule", clamp_file, fails=True)
    cli("govern --set mu1=1 mu3=-1 --out toward", SPRITES)
    assert read_results("toward")["governed"]["agreement"] > 0.8
    assert Image.open("toward/promise.gif").n_frames == 30
    reach = acbvae.Agent.reach
    monkeypatch.setattr(acbvae.Agent, "reach", lambda self, obs, target, sample=False: -reach(self, obs, target))
    monkeypatch.setattr(videos, "render_comparison", lambda *_: {})
    cli("govern --set mu1=1 mu3=-1 --out away", SPRITES)
    assert read_results("away")["governed"]["agreement"] < 0.3


def test_reach_with_sweep_and_search(cli, skip_figures, monkeypatch):
    monkeypatch.setitem(goals.GOALS, "reward", goals.GOALS["reward"]._replace(repeats=3))  # an episode has 20 steps
    train.train(POINT, steps=10_000, out="ckpt.pt")
    agreements = {}
    for flag in ("--reach", ""):
        cli(f"{GOVERN_POINT} --sweep {flag}")
        agreements[flag] = np.median([sweep["agreement"] for sweep in read_results()["sweep"].values()])
    assert agreements["--reach"] > 0.5 > agreements[""]
    cli(f"{GOVERN_POINT} --search reward --rounds 25 --reach")
    assert json.loads(Path("ckpt_govern/reward.json").read_text())["mode"] == "reach"
    assert read_results()["governed"]["return"] > -33  # the zero action returns about −40


# ---------------------------------------------------------------------------------------------
# The live window


def create_window(agent, vec_env, reach):
    matplotlib.use("agg")
    act, predict = partial(govern.select_steered_action, agent, reach), partial(govern.predict_steered_state, agent)
    return live.LiveWindow(StateRenderer(agent), vec_env, act, predict, reach)


def test_slider_clamps_its_latent_and_checkbox_releases_it():
    agent = new_agent(POINT)
    inputs = record_policy_inputs(agent)
    with envs.VecEnv(POINT, 1, [0]) as vec_env:
        window = create_window(agent, vec_env, reach=False)
        window.sliders[1].set_val(4)
        mu = agent.encode(vec_env.obs)[0][0]
        window.step_env()
        assert inputs[-1].tolist() == [mu[0], 4, *mu[2:]]
        window.checkboxes.set_active(1)
        mu = agent.encode(vec_env.obs)[0][0]
        window.step_env()
        assert np.array_equal(mu, inputs[-1])


def test_sliders_combine_in_one_prediction_that_the_sprite_reaches(monkeypatch):
    agent = acbvae.load(SPRITES)
    sources.reopen_source(agent)
    monkeypatch.setattr(live.time, "monotonic", lambda: 7.0)  # no step is ever due
    with envs.VecEnv(agent.env, 1, [0]) as vec_env:
        window = create_window(agent, vec_env, reach=True)
        monkeypatch.setattr(window.figure.canvas, "draw", lambda: None)
        window.update_frame(None)
        window.sliders[0].set_val(1.2)
        window.sliders[1].set_val(-1.2)
        for _ in range(10):
            window.step_env()
        window.update_frame(None)
        real, predicted = (np.argwhere(np.max(x.get_array(), axis=2) > 128).mean(0) for x in window.images)
        assert predicted[0] > 40 and predicted[1] < 24 and real == approx(predicted, abs=3)
        window.reset_sliders()
        assert not any(window.checkboxes.get_status()) and window.sliders[0].val == 0
