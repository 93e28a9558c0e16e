"""One timed run of acbvae or of a peer library. speed.py starts it in a process of its own.

Every library is measured in the same way: the wall-clock time and the step are recorded during training, and the
policy is copied at intervals. The copies are evaluated after training, outside the measured time.
"""

import argparse
import copy
import json
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Policy = Callable[[np.ndarray], np.ndarray]
Callback = Callable[[int, Callable[[], Policy]], None]  # receives the step, and a function that copies the policy
TARGET_RETURN, EVALUATION_INTERVAL = 6000, 40_000


def create_mujoco_model(args: argparse.Namespace) -> Any:
    """Return the peer's PPO with our PPO settings, and with the best network that we know for it."""
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    if args.library == "sbx":
        from flax.linen import elu as activation
        from sbx import PPO
    else:
        from stable_baselines3 import PPO
        from torch.nn import ELU as activation
    ours = json.loads(args.settings)
    envs = VecNormalize(make_vec_env(args.env, ours["num_envs"]), gamma=ours["gamma"])
    network = dict(net_arch=[128, 64], activation_fn=activation, log_std_init=-0.7)
    return PPO("MlpPolicy", envs, n_steps=ours["rollout"], batch_size=ours["minibatch"], n_epochs=ours["epochs"],
               gamma=ours["gamma"], gae_lambda=ours["gae_lambda"], clip_range=ours["clip"], policy_kwargs=network,
               learning_rate=lambda remaining: ours["lr"] * remaining, seed=args.seed, device="cpu")  # fmt: skip


def create_atari_model(args: argparse.Namespace) -> Any:
    """Return A2C with the settings of RL Baselines3 Zoo."""
    from stable_baselines3 import A2C
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

    envs = make_atari_env(f"ale_py:{args.env}", 16, vec_env_cls=SubprocVecEnv if args.processes else DummyVecEnv)
    return A2C("CnnPolicy", VecFrameStack(envs, 4), vf_coef=0.25, ent_coef=0.01, seed=args.seed, device=args.device)


def train_peer(args: argparse.Namespace, callback: Callback) -> None:
    import torch

    torch.set_num_threads(args.threads)
    model = create_atari_model(args) if "NoFrameskip" in args.env else create_mujoco_model(args)

    def copy_policy() -> Policy:
        normalizer = model.get_vec_normalize_env()
        statistics = copy.deepcopy(normalizer.obs_rms)
        # JAX arrays are immutable, so SBX's policy needs no deep copy.
        policy = copy.copy(model.policy) if args.library == "sbx" else copy.deepcopy(model.policy.state_dict())

        def act(obs: np.ndarray) -> np.ndarray:
            if args.library == "sbx":
                model.policy = policy
            else:
                model.policy.load_state_dict(policy)
            return model.predict(normalizer._normalize_obs(obs, statistics), deterministic=True)[0]

        return act

    def on_step(*_: object) -> bool:
        callback(model.num_timesteps, copy_policy)
        return True

    model.learn(args.steps, callback=on_step)


def train_acbvae(args: argparse.Namespace, callback: Callback) -> None:
    """Do what `python train.py --env ...` does, including its saves and its figure."""
    import train
    from acbvae_kit.training.run import start_run

    options: dict[str, Any] = dict(
        steps=args.steps, seed=args.seed, device=args.device, out=args.out.with_suffix(".pt")
    )
    with start_run(args.env, **options) as (agent, source, run):
        finish_iteration = run.logger.finish_iteration

        def finish_and_record() -> None:
            finish_iteration()
            callback(run.logger.step, lambda: copy.deepcopy(agent.eval()).act)

        run.logger.finish_iteration = finish_and_record  # type: ignore[method-assign]
        train.learn(agent, source, run)


def evaluate_policy(env_id: str, act: Policy) -> float:
    """Return the mean return of the deterministic actions, over the same five episodes for every library."""
    import gymnasium as gym

    envs, returns, is_running = gym.make_vec(env_id, 5, "sync"), np.zeros(5), np.ones(5, bool)
    obs = envs.reset(seed=1000)[0]
    while is_running.any():
        obs, reward, terminated, truncated, _ = envs.step(act(obs))
        returns += reward * is_running
        is_running &= ~(terminated | truncated)
    return float(returns.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["acbvae", "sb3", "sbx"])
    parser.add_argument("env")
    parser.add_argument("steps", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1, help="a peer's torch threads; JAX uses every core")
    parser.add_argument("--processes", action="store_true", help="give each of a peer's Atari games a process")
    parser.add_argument("--settings", help="our settings, as JSON")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    clock: list[tuple[float, int]] = []
    policies: list[tuple[float, Policy]] = []

    def record_progress(step: int, copy_policy: Callable[[], Policy]) -> None:
        if not clock or step >= clock[-1][1] + 2048:
            clock.append((time.time(), step))
        if args.steps >= 1_000_000 and step >= (len(policies) + 1) * EVALUATION_INTERVAL:
            policies.append((time.time(), copy_policy()))

    (train_acbvae if args.library == "acbvae" else train_peer)(args, record_progress)
    result: dict[str, Any] = {"clock": clock, "end": time.time()}
    if policies:
        times = (moment for moment, act in policies if evaluate_policy(args.env, act) >= TARGET_RETURN)
        result |= {"return": evaluate_policy(args.env, policies[-1][1]), "target_time": next(times, None)}
    args.out.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
