"""Draw a MuJoCo robot from the simulator's geometry. This needs no OpenGL, and works for decoded states too."""

from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from acbvae_kit.rendering.plots import MAPPED_COLOR

WIDTH, HEIGHT = 224, 168  # of a video frame, in pixels
FREE, BALL, SLIDE, HINGE = range(4)  # MuJoCo's joint types
# The entries that each joint type has in qpos and in qvel.
QUATERNION, ANGULAR = [f"quaternion {axis}" for axis in "wxyz"], [f"{axis} angular velocity" for axis in "xyz"]
QPOS_NAMES = {FREE: [*"xyz", *QUATERNION], BALL: QUATERNION, SLIDE: [""], HINGE: ["angle"]}
QVEL_NAMES = {FREE: [f"{x} velocity" for x in "xyz"] + ANGULAR, BALL: ANGULAR, SLIDE: ["velocity"], HINGE: ["velocity"]}
# Readable names for the joints of Gymnasium's planar robots.
JOINT_NAMES = {"rootx": "forward", "rootz": "torso height", "rooty": "torso pitch", "root": "torso"} | {
    side[0] + part: f"{side} {part}" for side in ("back", "front") for part in ("thigh", "shin", "foot")
}


def match_columns(observed: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """For each column of `observed`, return the index of the only column of `reference` that equals it, or −1."""
    is_equal = np.isclose(observed[:, :, None], reference[:, None], atol=1e-6).all(0) & (np.ptp(reference, axis=0) > 0)
    return np.where(is_equal.sum(1) == 1, is_equal.argmax(1), -1)


class MujocoRenderer:
    """Names a robot's actions and observation elements, and draws it from the side or, if it is flat, from above."""

    def __init__(self, env: Any) -> None:
        model, data = env.unwrapped.model, env.unwrapped.data
        self.model, self.data = model, data
        # Assume no layout: take random steps, and compare the observations and actions with the simulator's state.
        env.action_space.seed(0)
        rows = []
        for seed in range(6):
            env.reset(seed=seed)
            obs = env.step(action := env.action_space.sample())[0]
            rows.append([np.array(x, float).ravel() for x in (obs, [*data.qpos, *data.qvel], action, data.ctrl)])
        obs, state, action, ctrl = map(np.array, zip(*rows, strict=True))
        sources = match_columns(obs.clip(-10, 10), state.clip(-10, 10))  # Hopper and Walker2d clip their velocities
        # Standardizing lets an action match its actuator through a wrapper that rescales it.
        actuators = match_columns(*((x - x.mean(0)) / (x.std(0) + 1e-12) for x in (action, ctrl)))

        joints = [model.joint(j).name or f"joint {j + 1}" for j in range(model.njnt)]
        joints = [JOINT_NAMES.get(name, name.removesuffix("_joint").replace("_", " ")) for name in joints]
        entries = [(j, x) for names in (QPOS_NAMES, QVEL_NAMES) for j, k in enumerate(model.jnt_type) for x in names[k]]
        state_names = [f"{joints[j]} {x}".strip() for j, x in entries]
        state_names = [name.replace("torso height velocity", "upward velocity") for name in state_names]
        self.observation_names = [state_names[k] if k >= 0 else f"s{i + 1}" for i, k in enumerate(sources)]
        self.action_names, self.action_elements = [], []  # the latter: observation indices of each action's joint
        for i, k in enumerate(actuators):
            # `actuator_trnid` is a joint index only for transmission types 0 and 1, not for a tendon or a site.
            j = model.actuator_trnid[k, 0] if k >= 0 and model.actuator_trntype[k] <= 1 else -1
            actuator_name = model.actuator(k).name if k >= 0 else ""
            self.action_names.append(joints[j] if j >= 0 else actuator_name or f"a{i + 1}")
            self.action_elements.append({e for e, x in enumerate(sources) if x >= 0 and entries[x][0] == j})

        # A pose needs all of qpos, apart from the first two entries if they only translate the robot.
        self.pose_indices = np.flatnonzero((sources >= 0) & (sources < model.nq))
        self.qpos_indices = sources[self.pose_indices]
        missing = set(range(model.nq)) - set(self.qpos_indices)
        self.has_pose = all(k < 2 and model.jnt_type[entries[k][0]] in (FREE, SLIDE) for k in missing)
        self.is_mobile = self.has_pose and bool(missing)
        self.qpos_bodies = model.jnt_bodyid[[j for j, _ in entries[: model.nq]]]
        self.is_side_view = not (abs(model.jnt_axis[model.jnt_type == HINGE, 2]) > 0.99).all()
        self.geom_ids = np.flatnonzero((model.geom_bodyid > 0) & (model.geom_type > 1))  # without the terrain
        self.colors = np.where(model.geom_bodyid[self.geom_ids] % 2, "#1f5f99", "#4c9ad4")
        width, height = np.ptp(self.compute_segments(model.qpos0).reshape(-1, 2), axis=0) + 0.2
        self.view_height = 1.3 * max(height, width / 1.1)  # in meters, with room for a somersault

    def get_qpos(self, obs: np.ndarray) -> np.ndarray:
        qpos = np.zeros(self.model.nq)
        qpos[self.qpos_indices] = obs.ravel()[self.pose_indices]
        return qpos

    def compute_segments(self, qpos: np.ndarray) -> np.ndarray:
        """Return the two ends of each capsule in the image plane: (geoms, 2, 2). A sphere's ends coincide."""
        import mujoco

        self.data.qpos[:] = qpos
        mujoco.mj_kinematics(self.model, self.data)
        center, axis = self.data.geom_xpos[self.geom_ids], self.data.geom_xmat[self.geom_ids, 2::3]
        half = axis * self.model.geom_size[self.geom_ids, 1:2]
        return np.stack([center - half, center + half], axis=1)[..., [0, 2 if self.is_side_view else 1]]

    def measure_torso(self, qpos: np.ndarray, qvel: np.ndarray) -> dict[str, float]:
        """Return the torso's mean forward speed (m/s), height (m) and pitch (rad, nose down) over some steps."""
        if not self.is_mobile:
            return {}
        heights, pitches = [], []
        for pose in qpos:
            self.compute_segments(pose)
            heights.append(self.data.xpos[1, 2])
            pitches.append(np.arctan2(-self.data.xmat[1, 6], self.data.xmat[1, 0]))
        return {"speed": qvel[:, 0].mean(), "height": np.mean(heights), "pitch": np.unwrap(pitches).mean()}

    def render_pose(self, qpos: np.ndarray) -> np.ndarray:
        """Render the whole robot. The camera follows it, so marks on the ground show its progress."""
        segments = self.compute_segments(qpos)
        center, view_height = segments.mean((0, 1)), self.view_height
        if self.is_side_view:  # keep the ground fixed, and zoom out for a high jump
            view_height = max(view_height, segments[..., 1].max() / 0.85)
            center[1] = 0.42 * view_height
        return self.render_layers([(segments, self.colors)], center, view_height, 1)

    def render_sweep(self, states: np.ndarray) -> list[np.ndarray]:
        """Render close-ups of the moving parts over the middle pose in gray. The main joints are orange."""
        qpos = np.array([self.get_qpos(state) for state in states])
        poses, ranges = np.array([self.compute_segments(x) for x in qpos]), np.ptp(qpos, axis=0)
        is_driven = np.isin(self.model.geom_bodyid[self.geom_ids], self.qpos_bodies[ranges >= 0.7 * ranges.max()])
        distances = np.linalg.norm(np.ptp(poses, axis=0), axis=-1).max(1)  # (geoms,)
        points = poses[:, is_driven | (distances >= 0.7 * distances.max())].reshape(-1, 2)
        view_height = max(1.2 * (np.ptp(points, axis=0) * [HEIGHT / WIDTH, 1]).max() + 0.1, self.view_height / 2.5)
        center, colors = (points.min(0) + points.max(0)) / 2, np.where(is_driven, MAPPED_COLOR, self.colors)
        reference = poses[len(poses) // 2], ["#c4c4c4"] * len(colors)
        return [self.render_layers([reference, (pose, colors)], center, view_height, 1.5) for pose in poses]

    def render_layers(self, layers: list[Any], center: np.ndarray, view_height: float, zoom: float) -> np.ndarray:
        """Render the ground and then each (segments, colors) layer, at twice the final size for antialiasing."""
        image = Image.new("RGB", (round(2 * zoom * WIDTH), round(2 * zoom * HEIGHT)), "white")
        draw, pixels_per_meter = ImageDraw.Draw(image), image.height / view_height

        def project(points: Any) -> list[Any]:
            return ((points - center) * [1, -1] * pixels_per_meter + np.divide(image.size, 2)).tolist()

        y = 0 if self.is_side_view else center[1] - 0.45 * view_height
        for x in round(center[0]) + np.arange(-4, 4, 0.5):
            draw.line(project([[x - 0.06, y - 0.06], [x, y], [x + 0.5, y]]), "#999999", 2)
        radii = pixels_per_meter * self.model.geom_size[self.geom_ids, 0]
        for segments, colors in layers:
            for ends, radius, color in zip(project(segments), radii, colors, strict=True):
                draw.line(ends, color, round(2 * radius))
                for end in ends:
                    draw.circle(end, radius, color)
        return np.array(image.reduce(2))
