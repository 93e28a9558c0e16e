"""Every setting of a run, with its meaning and its limits. presets.py has the defaults for each kind of environment."""

from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from acbvae_kit.errors import UserError

MAX_ELEMENTS = 500_000_000  # in any one array
FIXED_BETA = {"ac-vae": 1.0, "ac-ae": 0.0, "vae": 1.0, "vae-same": 1.0}  # the baselines that are defined by their β


def setting(default: Any, meaning: str, low: float = 0, high: float = 1e6, **metadata: Any) -> Any:
    """Declare a field. `choices` lists its legal values, and `scope` names the problems on which it has an effect."""
    return field(default=default, metadata={"help": meaning, "range": (low, high)} | metadata)


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass
class Settings:
    """Each field is a keyword of `train` and a flag of train.py. Presets override these defaults."""

    # The problem
    env: str = setting("", "Gymnasium id, or module:ID for an environment in your own file")
    data: str = setting("", "train on the offline dataset in this .npz file, without an environment")
    steps: int = setting(200_000, "environment steps, rounded up to a whole rollout", 1, 1e9)
    seed: int = setting(0, "seed of the initialization, the environments and the sampling", 0, 1e18)
    algo: str = setting("ppo", "RL algorithm; random trains only the beta-VAE", choices=("ppo", "a2c", "random"))

    # The model
    model: str = setting("ac-beta-vae", "a baseline such as concat or beta-vae, or module:Class for your own subclass")
    latents: int = setting(0, "n; 0 selects 2m, but at least 4, or 10 for images; for Atari, m + 16", 0, 1024)
    max_auto_latents: int = setting(0, "raise that n to the state's size + 1, up to this", 0, 1024, scope="vectors")
    alpha: float = setting(0.3, "weight of the beta-VAE's loss, relative to the policy's")
    beta: float = setting(0.02, "weight of the KL term")
    capacity: float = setting(0.0, "final C, in nats, of the objective beta*|KL - C|")
    hidden: int = setting(64, "units in a hidden layer", 1, 2048)
    layers: int = setting(1, "hidden layers in the encoder and in the decoder", 1, 8, scope="vectors")
    decoder_hidden: int = setting(0, "units in the decoder's layers; 0 derives it from --hidden or --channels", 0, 2048)
    activation: str = setting("relu", "of the encoder and the decoder", choices=("relu", "silu"), scope="vectors")
    channels: int = setting(32, "filters in the first convolution; 0 selects an MLP", 0, 128, scope="images")
    attention: int = setting(0, "spatial-softmax heads; 0 flattens the feature map", 0, 64, scope="convolutions")
    glimpse: float = setting(0.0, "width of each head's crop, relative to the image", 0, 1, scope="attention")
    frame_diff_gain: float = setting(0.0, "gain of frame differences; 0 reads plain frames", 0, 100, scope="Atari")
    decoder_rank: int = setting(0, "rank of a low-rank decoder; 0 selects spatial broadcast", 0, 128, scope="images")

    # Beyond the paper
    action_scale: float = setting(
        1.0, "shift of a mapped latent per unit of action; vectors derive it from data", 1e-3, 100
    )
    alignment: float = setting(0.0, "weight of the loss that makes mu_i change by action i")
    alignment_steps: int = setting(8, "steps over which the alignment loss measures that change", 1, 100)
    alignment_width: float = setting(0.0, "scale of a Cauchy alignment loss, in actions; 0 is squared error", 0, 100)
    sparsity: float = setting(0.0, "weight of the loss that makes a latent change few elements", scope="vectors")
    free_nats: float = setting(0.0, "free bits: the KL, in nats, that each latent carries without penalty", 0, 100)
    changed_pixel_weight: float = setting(0.0, "extra likelihood weight of changed pixels", 0, 1000, scope="images")
    agent_sprite_size: int = setting(0, "of the layered decoder, in pixels; 0 disables it", 0, 64, scope="Atari")
    consistency_weight: float = setting(0.0, "of the open-loop consistency loss", 0, 1000, scope="the layered decoder")
    min_action_std: float = setting(0.0, "lower bound of the policy's std", 0, 10, scope="continuous policies")
    bound_penalty: float = setting(0.0, "penalty on an out-of-bounds mean action", 0, 100, scope="continuous policies")
    policy_reads: str = setting("h", "h = [mu, sigma] as in the paper, or z", choices=("h", "z"), scope="policies")

    # Optimization
    num_envs: int = setting(16, "parallel environments", 1, 1024)
    rollout: int = setting(64, "steps of each environment in one training iteration", 1, 100_000)
    epochs: int = setting(10, "passes over each rollout", 1, 1000)
    minibatch: int = setting(256, "transitions in one gradient step", 1, 65_536)
    lr: float = setting(2e-3, "initial learning rate, which decays linearly to 0", 1e-9, 1)
    decoder_lr_scale: float = setting(1.0, "the decoder's learning rate, as a multiple of --lr", 1e-3, 100)
    max_precond_dim: int = setting(0, "SOAP preconditions layers with at most this many inputs; 0 is Adam", 0, 1024)
    gamma: float = setting(0.98, "discount factor", 0, 1, scope="policies")
    gae_lambda: float = setting(0.92, "lambda of generalized advantage estimation", 0, 1, scope="policies")
    clip: float = setting(0.2, "clipping range of the probability ratio", 1e-3, 10, scope="PPO")
    critic_weight: float = setting(0.5, "weight of the critic's loss", 0, 100, scope="policies")
    entropy: float = setting(0.0, "weight of the entropy bonus", 0, 100, scope="policies")
    action_std: float = setting(0.5, "initial std of the policy", 1e-3, 10, scope="continuous policies")
    max_grad_norm: float = setting(1.0, "threshold of gradient-norm clipping", 1e-3)

    extra: dict[str, Any] = field(default_factory=dict)  # the values of a subclass's `extra_settings`

    def __post_init__(self) -> None:
        """Validate all settings, whether they were typed or read from a checkpoint."""
        for name, spec in SETTING_FIELDS.items():
            value, flag = getattr(self, name), format_flag(name)
            check_type(name, value, spec.default)
            (low, high), choices = spec.metadata["range"], spec.metadata.get("choices")
            if choices and value not in choices:
                raise UserError(f"{flag} must be one of {', '.join(choices)}, not {value!r}.")
            if not isinstance(value, str) and not low <= value <= high:  # NaN fails this too
                raise UserError(f"{flag} must be between {low:g} and {high:g}, not {value}.")
        if bool(self.env) == bool(self.data):
            raise UserError("Give either --env ID (try --env HalfCheetah-v4) or --data FILE.npz.")
        if self.data and self.has_policy:
            raise UserError("An offline dataset cannot train a policy. Omit --algo.")
        if not self.has_policy and self.alpha == 0:
            raise UserError("With no policy and --alpha 0 there is nothing to learn. Raise --alpha.")
        if self.beta != FIXED_BETA.get(self.model, self.beta):
            raise UserError(f"--model {self.model} fixes beta. Omit --beta, or select a beta-vae model.")

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("extra", ()):
            raise AttributeError(f"There is no setting called {name}. Declare it in your class's extra_settings.")
        return self.extra[name]

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        extra = {name: value for name, value in values.items() if name not in SETTING_FIELDS}
        return cls(**{name: value for name, value in values.items() if name not in extra}, extra=extra)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "extra"} | self.extra

    def with_extra_defaults(self, model_class: type) -> Self:
        """Validate `extra` against the settings that `model_class` declares, and fill in their defaults."""
        defaults = get_extra_settings(model_class)
        for name, value in self.extra.items():
            if name not in defaults:
                raise UserError(f"There is no setting called {name!a}. See --help, or declare it in extra_settings.")
            check_type(name, value, defaults[name])
        return replace(self, extra=defaults | self.extra)

    def choose_latent_count(self, m: int, state_size: int, is_image: bool, is_atari: bool) -> int:
        minimum = 10 if is_image else max(4, min(state_size + 1, self.max_auto_latents))
        n = self.latents or (m + 16 if is_atari else max(2 * m, minimum))
        if n <= m:
            raise UserError(f"The action maps onto {m} latents and one more is needed. Use --latents {m + 1} or more.")
        return n

    def check_memory(self, state_size: int, is_image: bool) -> None:
        """Reject a rollout, minibatch or first layer that would not fit in a laptop's memory."""
        element_counts = {
            "--num-envs times --rollout": self.batch_size * (state_size + self.hidden + self.latents),
            "--minibatch": min(self.batch_size, self.minibatch) * state_size * (10 if is_image else 1),
            "--hidden": 4 * self.hidden * state_size,
        }
        for flags, count in element_counts.items():
            if count > MAX_ELEMENTS:
                raise UserError(f"{flags} needs {count:,} numbers, past the limit of {MAX_ELEMENTS:,}. Lower it.")

    @property
    def has_policy(self) -> bool:
        return self.algo != "random"

    @property
    def batch_size(self) -> int:
        """The number of transitions in one rollout."""
        return self.num_envs * self.rollout


SETTING_FIELDS = {spec.name: spec for spec in fields(Settings) if spec.name != "extra"}
RUN_OPTIONS = ("out", "paper", "resume", "overwrite", "device", "cores", "help")  # flags that are not stored


def check_type(name: str, value: Any, default: Any) -> None:
    if not isinstance(value, (int, float) if isinstance(default, float) else type(default)):
        raise UserError(f"{format_flag(name)} must be of type {type(default).__name__}, not {value!r}.")


def get_extra_settings(model_class: type) -> dict[str, Any]:
    """Return the `extra_settings` of a class, merged with those of its bases."""
    declarations = (vars(base).get("extra_settings", {}) for base in reversed(model_class.__mro__))
    defaults = {name: default for declared in declarations for name, default in declared.items()}
    for name, default in defaults.items():
        if name in ("extra", *RUN_OPTIONS, *dir(Settings)) or type(default) not in (bool, int, float, str):
            raise UserError(f"The extra setting {name!r} needs an unused name, and a bool, int, float or str default.")
    return defaults
