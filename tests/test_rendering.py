"""Labels, state images, charts and videos."""

from functools import partial
from io import BytesIO
from pathlib import Path

import gymnasium as gym
import matplotlib.style
import numpy as np
import pytest
import toy
from conftest import new_agent
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from PIL import Image, ImageColor, ImageSequence
from pytest import approx

from acbvae_kit.data import sources
from acbvae_kit.env import registry
from acbvae_kit.evaluation import rollouts
from acbvae_kit.rendering import images, plots
from acbvae_kit.rendering.mujoco_renderer import MujocoRenderer
from acbvae_kit.rendering.state_renderer import StateRenderer, mark_changes

ORANGE = ImageColor.getrgb(plots.MAPPED_COLOR)


def create_renderer(env, **settings):
    agent = new_agent(env, hidden=16, **settings)
    sources.reopen_source(agent, env)
    return StateRenderer(agent)


def make_stacked_hopper():
    return gym.wrappers.FrameStackObservation(gym.make("Hopper-v5"), 3)


class GoalHopper(HopperEnv):
    """Observes [qpos, goal, qvel]."""

    def __init__(self):
        super().__init__()
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (14,), float)

    def _get_obs(self):
        return np.concatenate([self.data.qpos, [1.0, 0.0], self.data.qvel])


@pytest.mark.parametrize(
    "source", ["HalfCheetah-v4", "Hopper-v5", "Walker2d-v5", "Swimmer-v4", "Ant-v5", make_stacked_hopper, GoalHopper]
)
def test_pose_from_observation_equals_the_simulator_pose(source):
    robot, env = MujocoRenderer(registry.make_env(source)), registry.make_env(source)
    env.reset(seed=0)
    for _ in range(5):
        obs = env.step(np.ones(env.action_space.shape))[0]
    drawn, real = robot.compute_segments(robot.get_qpos(obs)), robot.compute_segments(env.unwrapped.data.qpos)
    assert robot.has_pose and drawn - drawn[0, 0] == approx(real - real[0, 0])
    assert len(set(robot.observation_names)) == obs.size
    is_blue = np.ptp(robot.render_pose(robot.get_qpos(obs)), axis=2) > 50
    assert is_blue.sum() > 300 and not is_blue[[0, -1]].any() and not is_blue[:, [0, -1]].any()  # wholly in view


def test_observation_labels_follow_the_simulator_state():
    robot = MujocoRenderer(registry.make_env(GoalHopper))
    assert robot.observation_names[5:10] == ["foot angle", "s7", "s8", "forward velocity", "upward velocity"]
    assert robot.action_elements[2] == {5, 13}
    names = MujocoRenderer(registry.make_env(make_stacked_hopper)).observation_names
    assert (names[2], names[24], names[32]) == ("s3", "thigh angle", "foot velocity")  # only the newest frame is named


def test_observation_without_all_joint_angles_has_no_pose():
    robot = MujocoRenderer(registry.make_env("Reacher-v5"))  # it observes their sines and cosines
    assert not robot.has_pose and (robot.observation_names[0], robot.observation_names[6]) == ("s1", "joint0 velocity")


def test_tendon_actuator_is_not_labeled_with_a_joint(tmp_path):
    xml = Path(HopperEnv().fullpath).read_text()
    tendon = '<tendon><fixed name="t"><joint joint="foot_joint" coef="1"/></fixed></tendon><actuator>'
    motor = next(line for line in xml.splitlines() if "<motor" in line and "thigh_joint" in line)
    xml = xml.replace("<actuator>", tendon).replace(motor, '<motor name="pulley" tendon="t" ctrlrange="-1 1"/>')
    (file := tmp_path / "tendon.xml").write_text(xml)
    robot = MujocoRenderer(HopperEnv(str(file)))
    assert robot.action_names == ["pulley", "leg", "foot"] and robot.action_elements[0] == set()


def test_action_labels_follow_a_wrapper_that_reorders_and_rescales():
    env = gym.wrappers.TransformAction(gym.make("Hopper-v5"), lambda a: a[::-1] / 2, gym.spaces.Box(-2, 2, (3,)))
    assert MujocoRenderer(env).action_names == ["foot", "leg", "thigh"]


def test_sweep_of_a_pose_highlights_the_moving_joint():
    robot, states = MujocoRenderer(registry.make_env("HalfCheetah-v4")), np.zeros((9, 17))
    states[:, robot.observation_names.index("back foot angle")] = np.linspace(-0.3, 0.3, 9)
    columns = [(tile == ORANGE).all(2).nonzero()[1] for tile in robot.render_sweep(states)]
    assert min(map(len, columns)) > 1500  # a close-up: the foot covers about 150 pixels in a video frame
    assert (np.diff([x.mean() for x in columns]) < -1).all()


def test_stacked_hopper_is_drawn_from_its_newest_frame():
    renderer, env = create_renderer(make_stacked_hopper), gym.make("Hopper-v5")
    obs = np.stack([np.zeros(11), np.zeros(11), env.reset(seed=0)[0]])
    assert (renderer.render_state(obs) == create_renderer("Hopper-v5").render_state(obs[-1])).all()
    assert len(renderer.render_sweep(np.stack([obs] * 9))) == 9


def test_atari_actions_are_named_by_their_meanings():
    assert create_renderer("ALE/Breakout-v5", latents=7).latent_names[2:5] == ["μ3 (RIGHT)", "μ4 (LEFT)", "μ5"]


class NamedEnv(toy.Random):
    def __init__(self, **attributes):
        super().__init__(gym.spaces.Box(-1, 1, (2,)), gym.spaces.Box(-1, 1, (2,)))
        vars(self).update(attributes)

    def reset(self, seed=None, options=None):
        return super().reset(seed=seed)[0], {"factors": np.zeros(2)}

    def step(self, action):
        return *super().step(action)[:4], {"factors": np.zeros(2)}


def test_action_names_never_come_from_factor_names():
    assert create_renderer(partial(NamedEnv, factor_names=["wind", "x"])).action_names == ["a1", "a2"]
    renderer = create_renderer(partial(NamedEnv, action_names=["push", "pull"], observation_names=["x", "y"]))
    assert (renderer.latent_names[1], renderer.observation_names) == ("μ2 (pull)", ["x", "y"])


def test_render_fps_of_none_gives_a_video_at_the_default_rate():
    renderer = create_renderer(partial(NamedEnv, metadata={"render_fps": None, "render_modes": []}))
    video = images.Video([renderer.render_state(np.full(2, x)) for x in (-1.0, 1.0)], renderer.fps)
    assert [frame.info["duration"] for frame in ImageSequence.Iterator(Image.open(BytesIO(video.encode())))] == [
        100
    ] * 2


def test_environment_that_holds_a_mujoco_one_is_never_rendered():
    class Maze(NamedEnv):
        metadata, rendered = {"render_modes": ["rgb_array"]}, []

        def render(self):
            self.rendered.append(bool(self.inner))
            return np.zeros((9, 9, 3))

    for inner in (registry.make_env("Hopper-v5"), None):
        renderer = create_renderer(partial(Maze, inner=inner))
        rollouts.record_rollout(renderer.agent, renderer.agent.act, 1, 2, 0, renderer.render_frame)
    assert Maze.rendered == [False, False]


def test_changes_are_marked_by_sign():
    frame, reference = np.zeros((2, 1, 9, 3), np.uint8)
    frame[0, 1] = reference[0, 4] = 100
    assert mark_changes(frame, reference)[0, 1::3].tolist() == [[255, 220, 0], [40, 130, 255], [0, 0, 0]]


def test_bars_run_from_zero_to_their_value():
    rows = plots.render_bars(["", ""], [-0.5, 1], (-1, 1), highlighted=[1], size=20)[[12, 37]]
    first = (rows[0] == ImageColor.getrgb(plots.UNMAPPED_COLOR)).all(1).nonzero()[0]
    second = (rows[1] == ORANGE).all(1).nonzero()[0]
    assert (len(first), len(second), first[-1]) == (approx(45, abs=1), approx(90, abs=1), second[0])


def test_heat_map_colors_distinguish_sign_and_values_beyond_the_scale():
    table = plots.HeatMap("", np.array([[-0.77, 0, 0.5, 0.77, 3.94]]), ["a"], [*"vwxyz"], 0, scale=0.77)
    texts, colors, is_dark = zip(*table.list_cells()[0], strict=True)
    assert texts == ("−0.77", "0.00", "0.50", "0.77", "3.94") and is_dark == (True, False, False, True, True)
    assert all((table.render() == color).all(2).sum() > 1500 for color in colors) and len({*map(tuple, colors)}) == 5


def test_dark_style_does_not_change_a_chart():
    plot = partial(plots.plot_lines, np.arange(3), {"$x": np.eye(3)}, ["a", "b", "c"], ("x", "y"))
    expected = plot()
    with matplotlib.style.context(["dark_background", {"font.size": 30, "savefig.bbox": "tight"}]):
        assert plot() == expected and matplotlib.rcParams["figure.facecolor"] == "black"
