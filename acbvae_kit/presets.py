"""The default settings for each family of environments, and the values that --paper selects.

In increasing priority, a value comes from `Settings`, `PRESETS`, `PAPER` (with --paper), `FIXED_BETA` and the user.
"""

from typing import Any

from acbvae_kit.settings import FIXED_BETA, Settings

# fmt: off
# One recipe for all vector states. A low β and enough latents for the whole state let the decoder learn each
# action's effect, and a lower bound on exploration provides the data to identify it. training/setup.py lowers
# action_scale and beta for problems in which an action changes the state only slightly.
VECTOR = dict(alpha=1.0, beta=0.0005, max_auto_latents=64, layers=2, activation="silu", decoder_hidden=96,
              decoder_lr_scale=2.0, action_scale=0.3, min_action_std=0.3, bound_penalty=0.05, alignment=0.03,
              alignment_steps=1, alignment_width=0.1, sparsity=0.02)
MUJOCO = VECTOR | dict(steps=1_000_000, num_envs=64, rollout=32, epochs=3, minibatch=512, lr=1.8e-3,
                       max_precond_dim=128, gamma=0.99, gae_lambda=0.95, action_std=0.7)
# One recipe for all images except Atari's. The sprite environments have no reward, so they use it without a policy.
IMAGE = dict(steps=50_000, alpha=1.0, beta=3.0, hidden=128, channels=16, attention=2, glimpse=0.38, decoder_hidden=48,
             action_scale=0.4, alignment=80.0, alignment_steps=4, free_nats=2.0, num_envs=64, rollout=30, epochs=1,
             minibatch=32, lr=5e-3, decoder_lr_scale=2.0, max_precond_dim=400, action_std=0.7, min_action_std=0.7,
             bound_penalty=0.05)
SPRITES = IMAGE | dict(algo="random", steps=80_000)
ATARI = dict(steps=1_500_000, alpha=0.01, beta=0.02, hidden=128, channels=16, attention=8, frame_diff_gain=8.0,
             decoder_rank=12, agent_sprite_size=16, action_scale=0.15, consistency_weight=70.0,
             changed_pixel_weight=4.0, free_nats=3.0, rollout=32, epochs=2, minibatch=128, lr=7e-4,
             decoder_lr_scale=2.0, max_precond_dim=256, gamma=0.99, gae_lambda=0.9, critic_weight=1.0, entropy=0.02,
             max_grad_norm=5.0)
# In games where little moves, the reconstruction loss is small, so α can be larger and one epoch is enough.
LOW_MOTION_ATARI = ATARI | dict(alpha=0.03, critic_weight=3.0, epochs=1, lr=1e-3)

PRESETS: dict[str, dict[str, Any]] = {
    "vector": VECTOR,
    "image": IMAGE,
    "vector data": VECTOR | dict(algo="random"),
    "image data": SPRITES,
    # The square often occludes the heart. A glimpse then does not help, and only a long run does.
    "DSprites": SPRITES | dict(steps=800_000, channels=32, glimpse=0.0, alignment=30.0, alignment_steps=8,
                               free_nats=2.5, decoder_lr_scale=4.0, max_precond_dim=0),
    "DSpritesColor": SPRITES,
    "atari": ATARI,
    # The paddle crosses the screen in few steps, so each step covers more of the prior's range.
    # A policy on [μ, σ] scores more here, but by reading σ, which no traversal shows.
    "Breakout": LOW_MOTION_ATARI | dict(steps=2_000_000, action_scale=0.33, entropy=0.01, policy_reads="z"),
    "Seaquest": LOW_MOTION_ATARI,
    "mujoco": MUJOCO,
    # With more initial exploration noise, the cheetah often learns to run on its back.
    "HalfCheetah": MUJOCO | dict(gamma=0.98, gae_lambda=0.92, action_std=0.35, clip=0.3),
    # In these two, contacts make alignment unattainable, and the full weights would lower the fidelity.
    "Hopper": MUJOCO | dict(gamma=0.995, rollout=64, lr=2e-3, alignment=0.005, sparsity=0.004),
    "Walker2d": MUJOCO | dict(gamma=0.993, rollout=64, lr=2e-3, alpha=0.3, decoder_hidden=128, min_action_std=0.4,
                              alignment=0.005, sparsity=0.008),
    # A swimming stroke is rewarded late. With a smaller λ, half of the runs converge to a slow gait.
    "Swimmer": MUJOCO | dict(gamma=0.9999, gae_lambda=0.995, action_std=1.0, num_envs=8, rollout=256,
                             minibatch=256, lr=1e-3),
}
# A2C takes one gradient step on each rollout, so its rollouts are short.
A2C = dict(num_envs=16, rollout=5, epochs=1, minibatch=65_536, gae_lambda=1.0, lr=7e-4)

# --paper disables all our additions to the method, including the SOAP preconditioner.
NO_ADDITIONS = dict(max_auto_latents=0, action_scale=1.0, min_action_std=0.0, bound_penalty=0.0, alignment=0.0,
                    sparsity=0.0, free_nats=0.0, changed_pixel_weight=0.0, agent_sprite_size=0, consistency_weight=0.0,
                    decoder_lr_scale=1.0, max_precond_dim=0, policy_reads="h")
# For each family: the values that the paper states, and our choices for what it leaves open.
PAPER_SPRITES = dict(algo="random", steps=1_100_000, channels=0, latents=10)
SPRITE_CHOICES = dict(hidden=128, minibatch=128, lr=1e-3)
PAPER_ATARI = dict(algo="a2c", alpha=0.001, beta=10.0, latents=20)
PAPER: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "DSprites": (PAPER_SPRITES | dict(beta=20.0), SPRITE_CHOICES),
    "DSpritesColor": (PAPER_SPRITES | dict(beta=6.0), SPRITE_CHOICES | dict(capacity=25.0)),
    "atari": (PAPER_ATARI, {}),
    "Seaquest": (PAPER_ATARI, {}),
    "Breakout": (PAPER_ATARI | dict(latents=5), {}),
}
# On MuJoCo it states PPO and n = 2m. It calls α "relatively small" and gives only Atari's; a β-VAE has β ≥ 1.
PAPER |= dict.fromkeys(("mujoco", "HalfCheetah", "Hopper", "Walker2d", "Swimmer"),
                       (dict(algo="ppo", latents=0), dict(alpha=0.001, beta=1.0)))
# fmt: on


def resolve_settings(family: str, flags: dict[str, Any], paper: bool = False) -> Settings:
    """Return the settings for `family`, a key of PRESETS, given the user's flags."""
    stated, chosen = PAPER.get(family, ({}, {}))
    overrides: dict[str, Any] = NO_ADDITIONS | chosen | stated if paper else {}
    preset: dict[str, Any] = PRESETS[family] | (A2C if (overrides | flags).get("algo") == "a2c" else {})
    if flags.get("policy_reads") == "z":  # then z must carry enough information to act on
        preset["beta"] = min(preset.get("beta", Settings.beta), 0.1)
    if flags.get("model") in FIXED_BETA:  # these baselines have the plain ELBO, without a capacity
        overrides |= {"beta": FIXED_BETA[flags["model"]], "capacity": 0.0}
    return Settings.from_dict(preset | overrides | flags)


def describe_paper_settings(family: str, flags: dict[str, Any], settings: Settings) -> str:
    """Say which values of a --paper run the paper states, and which are ours."""
    stated, chosen = PAPER.get(family, ({}, {}))
    stated_names = [name for name in ["action_scale", *stated] if name not in flags]
    other_names = dict.fromkeys(["alpha", "beta", *chosen, "latents", "steps", "hidden", "lr", "epochs", "minibatch"])
    paper_text, our_text = (
        ", ".join(f"{name}={getattr(settings, name)}" for name in names)
        for names in (stated_names, [name for name in other_names if name not in stated_names])
    )
    return f"From the paper: {paper_text}; no auxiliary loss.\nNot from the paper: {our_text}, Adam, and all the rest."
