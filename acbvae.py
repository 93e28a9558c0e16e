"""The Action-Conditional β-VAE of Yang et al., "Towards Governing Agent's Efficacy".

                                 ┌──► policy ──► a_t ──► a_map = [a, 0]
    s_t ──► encoder ──► h = [μ, σ]                         │
                                 └──► z = μ + σ·ε ──────► (+) ──► decoder ──► ŝ_{t+1}

One encoder feeds a policy and a β-VAE. The decoder predicts the *next* state, and the action
reaches it only as a shift of the first m latents. That encourages these "mapped" latents to
encode what the agent controls, and leaves the others for the rest of the environment.
Decoding along one latent then shows what it encodes, and the policy acts on the same latents.

This file defines the model: four networks, the forward pass, the losses and the baselines.
train.py has the algorithm that trains it.

Shapes: B states in a batch, n latents, m < n entries in an action vector.
"""

from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Categorical, Normal

from acbvae_kit.data import checkpoints
from acbvae_kit.env.space_spec import SpaceSpec
from acbvae_kit.errors import UserError
from acbvae_kit.imports import import_user_module
from acbvae_kit.nn import introspection
from acbvae_kit.nn.distributions import SampledLatentDistribution
from acbvae_kit.nn.image_decoders import ImageDecoder
from acbvae_kit.nn.image_encoders import SharedFeatureHead, create_image_features
from acbvae_kit.nn.layered_decoder import LayeredDecoder
from acbvae_kit.nn.layers import create_linear, create_mlp, inference
from acbvae_kit.nn.preprocessing import ActionCodec, ObservationPreprocessor, RunningMeanStd
from acbvae_kit.settings import Settings

Batch = dict[str, Tensor]  # named columns, with one row for each transition (s_t, a_t, s_{t+1})

# ---------------------------------------------------------------------------------------------
# The four networks. For images, convolutional networks from the kit replace the MLPs.


class Encoder(nn.Module):
    """The approximate posterior q(z | s) = N(μ, σ²): one independent Gaussian for each latent.

    μᵢ is the state's coordinate along latent i, and σᵢ is the uncertainty of that coordinate.
    A latent with μ = 0 and σ = 1 in every state equals the prior and carries no information.
    That is how the model deactivates spare latents; if all do it, it is posterior collapse.
    """

    def __init__(
        self, preprocessor: ObservationPreprocessor, settings: Settings, projection: Callable[..., Tensor] | None = None
    ) -> None:
        super().__init__()
        self.projection = projection  # an optional function of μ, which only Atari's layered decoder needs
        self.features: nn.Module
        if preprocessor.is_image:
            self.features = create_image_features(preprocessor, settings)
        else:
            hidden_sizes = [settings.hidden] * settings.layers
            self.features = create_mlp(preprocessor.size, *hidden_sizes, activation=settings.activation)
        # One layer outputs both halves of h, so it has 2n units.
        self.head = create_linear(settings.hidden, 2 * settings.latents, gain=0.1 if preprocessor.is_image else 1.0)
        # Initialize σ ≈ 0.13. With σ ≈ 1 the noise would mask μ before the decoder has learned to use it.
        self.head.bias.data[settings.latents :] = -2

    def forward(self, s: Tensor) -> tuple[Tensor, Tensor]:
        mu, raw_sigma = self.head(self.features(s)).chunk(2, dim=1)  # (B, n) each
        # σ = softplus(x) = ln(1 + eˣ) is positive for any x. The 1e-4 keeps ln σ, in the KL, finite.
        sigma = F.softplus(raw_sigma.contiguous()) + 1e-4
        return self.projection(mu) if self.projection else mu, sigma


class Policy(nn.Module):
    """The actor π(a | h): a distribution over actions, given h = [μ, σ].

    The policy never receives the state itself. All its information passes through the latents,
    which is why changing μ changes what the agent does.
    """

    def __init__(self, input_size: int, action_codec: ActionCodec, settings: Settings) -> None:
        super().__init__()
        self.action_codec, self.min_std = action_codec, settings.min_action_std
        # A small last layer makes the initial policy the same in every state, so exploration is unbiased.
        self.layers = nn.Sequential(*create_mlp(input_size, 64), create_linear(64, action_codec.output_size, gain=0.01))
        if action_codec.is_continuous:
            # The exploration noise is learned too: one state-independent ln(std) for each action entry.
            self.log_std = nn.Parameter(torch.full((action_codec.m,), settings.action_std).log())

    def forward(self, h: Tensor) -> Normal | Categorical:
        output = self.layers(h)
        if self.action_codec.is_continuous:
            # A diagonal Gaussian centered on the output. Its standard deviation has a lower bound for the
            # decoder's sake: an action's effect is identifiable only if the action varies in a given state.
            return Normal(output, self.log_std.exp().clamp(min=self.min_std), validate_args=False)  # (B, m)
        # Discrete actions: a softmax over the options of each component.
        return Categorical(logits=self.action_codec.reshape_logits(output), validate_args=False)


class Decoder(nn.Module):
    """The likelihood p(s_{t+1} | z + a_map): from a point in latent space to the next state.

    An ordinary VAE reconstructs s_t, which does not depend on a_t, so it would learn to ignore
    the action. Predicting s_{t+1} makes the action informative.
    """

    def __init__(self, input_size: int, preprocessor: ObservationPreprocessor, settings: Settings) -> None:
        super().__init__()
        self.layers: nn.Module
        if preprocessor.is_image:
            self.layers = ImageDecoder(input_size, preprocessor, settings)
        else:
            hidden_sizes = [settings.decoder_hidden or settings.hidden] * settings.layers
            hidden_layers = create_mlp(input_size, *hidden_sizes, activation=settings.activation)
            self.layers = nn.Sequential(*hidden_layers, create_linear(hidden_sizes[-1], preprocessor.size))

    def forward(self, z: Tensor) -> Tensor:
        # For a vector, the output is the standardized state. For an image, it is one logit for each pixel.
        return self.layers(z)


class Critic(nn.Module):
    """The value function V(s): the expected discounted return from state s under the policy.

    It is used only in training, to estimate advantages. It reads s rather than h, so the latents
    do not have to encode whatever predicts reward.
    """

    def __init__(self, encoder: nn.Module, preprocessor: ObservationPreprocessor, settings: Settings) -> None:
        super().__init__()
        self.layers: nn.Module
        if preprocessor.is_image:
            # Convolutions are expensive, so on images the critic is one layer on the encoder's features.
            # Of an encoder that is not an `Encoder`, only the output h is known, so the critic reads that.
            trunk = encoder.features if isinstance(encoder, Encoder) else encoder
            self.layers = SharedFeatureHead(trunk, preprocessor.shape)
        else:
            hidden_layers = create_mlp(preprocessor.size, settings.hidden, 64, layer_norm=True)
            self.layers = nn.Sequential(*hidden_layers, create_linear(64, 1))
        self.returns = RunningMeanStd(())  # of all returns so far

    def forward(self, s: Tensor) -> Tensor:
        # Returns can be in the thousands, but networks train best on targets near 1. So the layers
        # predict a standardized value, and this line converts it to units of reward.
        return self.returns.mean + self.returns.std * self.layers(s).squeeze(1)  # (B,)


# ---------------------------------------------------------------------------------------------
# The model: the paper's Fig. 1


def reparameterize(mu: Tensor, sigma: Tensor, epsilon: Tensor) -> Tensor:
    """Sample z ~ q(z | s) with the reparameterization trick (Kingma and Welling, 2014).

    Sampling has no derivative. With all the randomness in ε ~ N(0, I), z is a differentiable
    function of μ and σ, so the gradient of the decoder's loss reaches the encoder.
    """
    # z = μ + σ·ε
    return mu + sigma * epsilon  # (B, n)


def map_action(action: Tensor, n: int) -> Tensor:
    """Return the action-mapping vector: `action`, padded with zeros to the length n of z."""
    # a_map = [a, 0] ∈ ℝⁿ
    return F.pad(action, (0, n - action.shape[-1]))  # (B, m) -> (B, n)


class Prediction(NamedTuple):
    """The outputs of one forward pass through the β-VAE."""

    mu: Tensor  # (B, n)
    sigma: Tensor  # (B, n)
    next_s: Tensor  # ŝ_{t+1}, the decoder's output


class Agent(nn.Module):
    """The whole model. To try a variant, subclass it and call `train(env, model=YourAgent)`."""

    # A subclass's own hyperparameters and their defaults. Each becomes a keyword of `train`, a flag
    # of train.py and an attribute of `self.settings`, and is stored in the checkpoint.
    extra_settings: ClassVar[dict[str, Any]] = {}

    latent_effects: Tensor
    env: Any = None  # the environment's id or factory, where it is known
    source_identity = ""  # a hash of the environment or dataset that the agent was trained on
    # `inspect_behavior` measures these three, so they are also right for a subclass.
    uses_action = True  # the decoder's input depends on the action
    predicts_next_state = True  # the decoder's target depends on s_{t+1}
    decodes_from_latents = True  # z and a alone determine the prediction, as a traversal requires

    def __init__(
        self,
        settings: Settings,
        preprocessor: ObservationPreprocessor,
        action_codec: ActionCodec,
        decoder_input_size: int | None = None,
        num_mapped: int | None = None,
    ) -> None:
        super().__init__()
        # `preprocessor` converts observations to s: standardized vectors, or pixels in [0, 1].
        # `action_codec` converts actions to a: scaled to ±1 if continuous, one-hot if discrete.
        self.settings, self.preprocessor, self.action_codec = settings, preprocessor, action_codec
        self.n, self.m = settings.latents, action_codec.m
        # These two differ from n and m only in a model without the action map, such as `ConcatAgent`.
        self.decoder_input_size = decoder_input_size or self.n
        self.num_mapped = self.m if num_mapped is None else num_mapped

        self.encoder = self.create_encoder()
        self.policy = Policy(2 * self.n if settings.policy_reads == "h" else self.n, action_codec, settings)
        self.decoder = self.create_decoder()
        self.critic = Critic(self.encoder, preprocessor, settings)
        # Not in the paper: row i is the mean change of the mapped μ per unit of aᵢ. The action map assumes
        # the identity. For discrete actions, where LEFT also lowers RIGHT's latent, training measures it.
        self.register_buffer("latent_effects", torch.eye(self.m))

    def condition(self, z: Tensor, a: Tensor) -> Tensor:
        """Return the decoder's input, given the action. This sum is the paper's central idea.

        The decoder cannot distinguish a larger zᵢ from a larger aᵢ. If action i moves an object to
        the right, then so must latent i, which encourages the encoder to store that object's
        position there. Training, `predict`, traverse.py and govern.py all use this one line.
        """
        # z + a_map
        return z + map_action(a, self.n)  # (B, n)

    def forward(self, s: Tensor, a: Tensor) -> Prediction:
        """The lower branch of Fig. 1: from (s_t, a_t) to a prediction of s_{t+1}."""
        # h = [μ, σ] = encoder(s_t). The policy reads the same h, so both losses train the encoder.
        mu, sigma = self.encoder(s)  # (B, n) each
        # The noise makes z an information bottleneck. Without it, the encoder could transmit any amount
        # of detail through tiny differences in μ. In eval mode, z is the posterior mean.
        z = reparameterize(mu, sigma, torch.randn_like(mu)) if self.training else mu
        # ŝ_{t+1} = decoder(z + a_map). Here a is recorded data, so no gradient flows through it to the policy.
        return Prediction(mu, sigma, self.decoder(self.condition(z, a)))

    def get_action_distribution(self, mu: Tensor, sigma: Tensor) -> Normal | Categorical | SampledLatentDistribution:
        """The upper branch of Fig. 1. The paper's policy reads μ and σ themselves, not the sample z."""
        if self.settings.policy_reads == "z":  # not in the paper: the policy gets only what the decoder gets
            return SampledLatentDistribution(lambda epsilon: self.policy(reparameterize(mu, sigma, epsilon)), mu)
        # a ~ π(a | h),  h = [μ, σ]
        return self.policy(torch.cat([mu, sigma], dim=1))

    def embed_action(self, action: np.ndarray) -> Tensor:
        """Convert the environment's actions to the vectors a that are added to z. The paper's scale is 1."""
        return self.settings.action_scale * self.action_codec.to_vector(action).to(self.preprocessor.device)  # (B, m)

    # -----------------------------------------------------------------------------------------
    # Extension points, besides `condition`. docs/extending.md has an example of each.

    def create_encoder(self) -> nn.Module:
        """Return a network that maps s to (μ, σ), each of shape (B, n)."""
        is_atari = self.preprocessor.is_atari
        return Encoder(self.preprocessor, self.settings, self.project_latents if is_atari else None)

    def create_decoder(self) -> nn.Module:
        """Return a network that maps (B, decoder_input_size) to (B, *preprocessor.target_shape)."""
        # Not in the paper: Atari's layered decoder. It needs the action map, and latents for two more layers.
        can_be_layered = (
            self.preprocessor.is_atari and self.num_mapped and self.decoder_input_size == self.n > self.m + 2
        )
        if self.settings.agent_sprite_size and can_be_layered:
            return LayeredDecoder(self.n, self.m, self.preprocessor, self.settings)
        return Decoder(self.decoder_input_size, self.preprocessor, self.settings)

    def get_target(self, s: Tensor, next_s: Tensor) -> Tensor:
        """Return the decoder's training target: the next state. An ordinary VAE would return s."""
        return next_s

    def compute_extra_losses(self, batch: Batch, prediction: Prediction) -> dict[str, Tensor]:
        """Return scalar terms to add to L_ac. Each key becomes a column of the log."""
        return {}

    @property
    def layered_decoder(self) -> LayeredDecoder | None:
        return self.decoder if isinstance(self.decoder, LayeredDecoder) else None

    def project_latents(self, mu: Tensor) -> Tensor:
        return self.layered_decoder.project_latents(mu) if self.layered_decoder else mu

    # -----------------------------------------------------------------------------------------
    # Using a trained agent. Inputs and outputs are NumPy batches in the environment's own units.
    # @inference disables gradients, and puts layers such as Dropout in eval mode.

    @inference
    def encode(self, obs: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return μ and σ for a batch of observations, each (B, n)."""
        mu, sigma = self.encoder(self.preprocessor.preprocess(obs))
        return mu.cpu().numpy().copy(), sigma.cpu().numpy()

    @inference
    def act_from(self, mu: np.ndarray, sigma: np.ndarray, sample: bool = False) -> np.ndarray:
        """Return the policy's deterministic action, or a sampled one. Change μ first to steer the agent."""
        if not self.settings.has_policy:
            raise UserError("This model was trained without a policy, so it cannot act.")
        distribution = self.get_action_distribution(self.to_latent_tensor(mu), self.to_latent_tensor(sigma))
        return self.action_codec.to_env(distribution.sample() if sample else distribution.mode)

    def act(self, obs: Any, sample: bool = False) -> np.ndarray:
        """Return the unsteered agent's action: `encode`, then `act_from`."""
        return self.act_from(*self.encode(obs), sample)

    @inference
    def predict(self, obs: Any, action: np.ndarray) -> np.ndarray:
        """Return the predicted next observation, from the same forward pass as in training."""
        s = self.preprocessor.preprocess(obs)
        output = self(s, self.embed_action(action)).next_s
        if not self.decodes_from_latents:  # for example, the output is s_{t+1} − s_t
            output = introspection.invert_target(self.get_target, self.preprocessor.get_newest_frame(s), output)
        return self.preprocessor.to_env(output)

    @inference
    def decode(self, z: np.ndarray, a: np.ndarray | None = None) -> np.ndarray:
        """Return the observation predicted from latents z, (B, n), and action vectors a, (B, m), by default 0."""
        if not self.decodes_from_latents:
            raise UserError(
                f"{type(self).__name__} cannot be decoded from z alone, because its prediction is not "
                "decoder(condition(z, a)).\nLatent traversals are therefore undefined; `predict` still works."
            )
        latents = self.to_latent_tensor(z)
        actions = latents.new_zeros(len(z), self.m) if a is None else latents.new_tensor(a)
        return self.preprocessor.to_env(self.decoder(self.condition(latents, self.settings.action_scale * actions)))

    def reach(self, obs: Any, target: Any, sample: bool = False) -> np.ndarray:
        """Not in the paper: return the action that moves the m mapped latents closest to `target`.

        Where `target` is NaN, the policy chooses that entry of the action, or it is 0 if there is no policy.
        """
        if not self.num_mapped:
            raise UserError(f"Reaching needs mapped latents, and the model {self.settings.model} has none.")
        mu, sigma = self.encode(obs)
        if np.shape(target) not in ((self.m,), (len(mu), self.m)):
            raise UserError(f"Expected a target of shape ({self.m},) or (B, {self.m}), got {np.shape(target)}.")
        # The next state is decoded from μ + a_map. Solving μ + a_map = target for the action gives
        # a = (target − μ) / action_scale, which needs neither a policy nor a reward.
        a = (np.array(target, float) - mu[:, : self.m]) / self.settings.action_scale  # (B, m)
        # The target may be several steps away. The nearest legal action then moves towards it.
        default_action = self.act_from(mu, sigma, sample) if self.settings.has_policy else None
        if self.layered_decoder:
            return self.layered_decoder.find_nearest(a, default_action)
        return self.action_codec.find_nearest(a, default_action, self.latent_effects.cpu().numpy())

    def to_latent_tensor(self, latents: np.ndarray) -> Tensor:
        if np.shape(latents)[1:] != (self.n,):
            raise UserError(f"Expected latents of shape (B, {self.n}), got {np.shape(latents)}.")
        return torch.from_numpy(np.array(latents, np.float32)).to(self.preprocessor.device)


# ---------------------------------------------------------------------------------------------
# The loss: eqs. 7 and 8 of the published paper. It maximizes and we minimize, so the signs differ.


def reconstruction_loss(prediction: Tensor, target: Tensor, image: bool) -> Tensor:
    """Return the negative log-likelihood −log p(s_{t+1} | z + a_map) of the real next state.

    It is summed over a state's elements and averaged over the batch. The sum matters: a mean
    over 64 × 64 pixels would shrink this term, which is equivalent to a β 4,096 times larger.
    """
    if image:
        # Each pixel is Bernoulli with mean ŝ = sigmoid(prediction):  −Σ s·ln ŝ + (1 − s)·ln(1 − ŝ)
        return F.binary_cross_entropy_with_logits(prediction, target, reduction="sum") / len(target)
    # Each element is Gaussian with mean ŝ and variance ½. Up to a constant, that gives Σ (ŝ − s)²
    return F.mse_loss(prediction, target, reduction="sum") / len(target)


def kl_divergence(mu: Tensor, sigma: Tensor) -> Tensor:
    """Return each latent's KL divergence from the prior, in nats (1 nat is 1.44 bits).

    Averaged over states, it is an upper bound on the information that the latent carries about
    the state. It is 0 at μ = 0, σ = 1, and grows with |μ| and as σ shrinks. Penalizing it keeps
    every latent near the prior N(0, 1), so that all have about the same range to traverse.
    """
    # KL(N(μ, σ²) ‖ N(0, 1)) = ½(μ² + σ² − 1) − ln σ
    return 0.5 * (mu * mu + sigma * sigma - 1) - sigma.log()  # (B, n)


def ac_loss(reconstruction: Tensor, kl: Tensor, beta: float, capacity: float = 0.0) -> Tensor:
    """Return L_ac, the β-VAE's negative evidence lower bound (ELBO). `kl` has one entry for each latent.

    β = 1 is the ordinary ELBO. With a larger β the encoder keeps only the most predictive
    information, and with too large a β it keeps none: posterior collapse. The published dSprites
    experiment penalizes the distance from a capacity C that rises during training. Elsewhere C = 0.
    """
    # L_ac = −E[log p(s_{t+1} | z + a_map)] + β·|KL(q(z | s_t) ‖ N(0, I)) − C|
    return reconstruction + beta * (kl.sum() - capacity).abs()


def total_loss(policy_loss: Tensor, vae_loss: Tensor, alpha: float) -> Tensor:
    """Return L_total. The policy and the β-VAE both train the shared encoder, and α weights them.

    With α = 0 this is ordinary reinforcement learning, and the latents have no particular meaning.
    """
    # L_total = L_policy + α·L_ac
    return policy_loss + alpha * vae_loss


# ---------------------------------------------------------------------------------------------
# The baselines of --model. Each changes one thing.


class ConcatAgent(Agent):
    """The usual conditional VAE. The decoder receives the action, but no latent is tied to it."""

    def condition(self, z: Tensor, a: Tensor) -> Tensor:
        return torch.cat([z, a], dim=1)  # (B, n + m)


class NoActionAgent(Agent):
    """A VAE that predicts the next state without receiving the action."""

    def condition(self, z: Tensor, a: Tensor) -> Tensor:
        return z


class SameFrameAgent(NoActionAgent):
    """An ordinary VAE, which reconstructs its input."""

    def get_target(self, s: Tensor, next_s: Tensor) -> Tensor:
        return s


class DeterministicAgent(Agent):
    """An autoencoder with the action map: z = μ, and β = 0."""

    def forward(self, s: Tensor, a: Tensor) -> Prediction:
        mu, sigma = self.encoder(s)
        return Prediction(mu, sigma, self.decoder(self.condition(mu, a)))


# Names that share a class differ only in β.
MODEL_CLASSES: dict[str, type[Agent]] = {
    "ac-beta-vae": Agent,
    "ac-vae": Agent,
    "ac-ae": DeterministicAgent,
    "concat": ConcatAgent,
    "beta-vae": NoActionAgent,
    "vae": NoActionAgent,
    "beta-vae-same": SameFrameAgent,
    "vae-same": SameFrameAgent,
}

# ---------------------------------------------------------------------------------------------
# Creating and loading an agent


def get_model_name(model: type[Agent] | str) -> str:
    """Return the name that a checkpoint records: a key of MODEL_CLASSES, or module:Class."""
    if not isinstance(model, type):
        return model
    builtin_names = (name for name, model_class in MODEL_CLASSES.items() if model_class is model)
    return next(builtin_names, f"{model.__module__}:{model.__name__}")


def get_model_class(model: type[Agent] | str) -> type[Agent]:
    """Return the class for a name. module:Class is imported, so it must come from the user, never from a file."""
    model_class = MODEL_CLASSES.get(model) if isinstance(model, str) else model
    if isinstance(model, str) and ":" in model:
        module_name, _, class_name = model.rpartition(":")
        model_class = getattr(import_user_module(module_name), class_name, None)
    if not (isinstance(model_class, type) and issubclass(model_class, Agent)):
        raise UserError(f"{model} is not a subclass of acbvae.Agent, nor one of {', '.join(MODEL_CLASSES)}.")
    return model_class


def create_agent(model_class: type[Agent], settings: Settings, obs_spec: SpaceSpec, action_spec: SpaceSpec) -> Agent:
    """Return an untrained agent whose networks fit the spaces, the settings and its own `condition`."""
    preprocessor, action_codec = ObservationPreprocessor(obs_spec), ActionCodec(action_spec)
    n = settings.choose_latent_count(action_codec.m, preprocessor.size, preprocessor.is_image, preprocessor.is_atari)
    settings = replace(settings, latents=n).with_extra_defaults(model_class)
    settings.check_memory(preprocessor.size, preprocessor.is_image)

    rng_state = torch.get_rng_state()
    agent = model_class(settings, preprocessor, action_codec)
    # `condition` may use a subclass's own parameters, so it can be inspected only on an instance.
    # If it is not the paper's sum, construct the agent again with the sizes that it implies.
    input_size, num_mapped = introspection.inspect_condition(agent)
    if (input_size, num_mapped) != (agent.decoder_input_size, agent.num_mapped):
        torch.set_rng_state(rng_state)  # so that a baseline starts from the same encoder as the full model
        agent = model_class(settings, preprocessor, action_codec, input_size, num_mapped)
    introspection.inspect_behavior(agent)
    return agent.to(memory_format=torch.channels_last)  # faster convolutions


def load(path: str | PathLike[str], model: type[Agent] | str | None = None) -> Agent:
    """Return the trained agent in a checkpoint, on the CPU and in eval mode. No environment is needed.

    A checkpoint stores weights and settings, but not classes. If it holds a subclass, pass that as `model`.
    """
    saved = checkpoints.read_checkpoint(path)
    saved_name = saved["settings"].model
    if model is None and ":" in saved_name:  # importing runs code, so only the user may request it
        raise UserError(f"{path} holds the variant {saved_name!a}. Give that class with --model, or model= in Python.")
    if model and get_model_name(model).rpartition(":")[2] != saved_name.rpartition(":")[2]:
        raise UserError(f"{path} holds the model {saved_name!a}, not {get_model_name(model)}. Check --model.")
    with torch.random.fork_rng(devices=[]):  # initialization must not advance the caller's generator
        specs = saved["observation_space"], saved["action_space"]
        agent = create_agent(get_model_class(model or saved_name), saved["settings"], *specs)
        checkpoints.restore_weights(agent, saved, path)
    return agent.eval()
