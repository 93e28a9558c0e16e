"""Upgrade the contents of a checkpoint from formats 1, 2 and 3 to format 4."""

import re
from typing import Any

import torch

from acbvae_kit.nn.preprocessing import ActionCodec

# fmt: off
# The values that reproduce a model from before the setting existed.
IMPLICIT_SETTINGS = dict(cover=0, layers=1, decoder_hidden=0, activation="relu", differences=0.0, strokes=0,
                         glimpse=0.0, motion=0.0, avatar=0, dreams=0.0, min_action_std=0.0, bound_penalty=0.0,
                         whiten=0, critic_weight=0.5, alignment_width=0.0, sparsity=0.0)
RENAMED_SETTINGS = dict(cover="max_auto_latents", differences="frame_diff_gain", strokes="decoder_rank",
                        motion="changed_pixel_weight", avatar="agent_sprite_size", dreams="consistency_weight",
                        decoder_pace="decoder_lr_scale", whiten="max_precond_dim")
# Prefixes of state_dict keys, replaced in this order: those of formats 1 and 2, and then those of all three.
FORMAT_2_PREFIXES = {"features": "encoder.features", "head": "encoder.head", "decoder": "decoder.layers",
                     "critic": "critic.layers", "returns": "critic.returns"}
FORMAT_3_PREFIXES = {
    "states": "preprocessor", "decoder.layers.layers.0.wave": "decoder.layers.layers.0.frequency",
    **{f"encoder.features.{old}": f"encoder.features.{new}" for old, new in dict(
        first="conv1", second="conv2", things="attention", rest="dense", last="output").items()},
    **{f"decoder.layers.{old}": f"decoder.{new}" for old, new in dict(
        steps="raw_displacements", centre="center", walls="bounds", awake="background_gain", scenery="background",
        finder="locator", avatar="agent_sprite", speck="object_sprite").items()},
    **{f"decoder.{sprite}_sprite.{old}": f"decoder.{sprite}_sprite.{new}" for sprite in ("agent", "object")
       for old, new in dict(shape="mask", shade="intensity", shows="visibility").items()},
    "decoder.locator.trust": "decoder.locator.cell_gates", "decoder.locator.votes": "decoder.locator.classifier",
    "decoder.background.layers.0.wave": "decoder.background.layers.0.frequency",
}
# fmt: on


def rename_weights(weights: dict[str, Any], prefixes: dict[str, str]) -> dict[str, Any]:
    for old, new in prefixes.items():
        weights = {re.sub(rf"^{re.escape(old)}(?=\.|$)", new, name): tensor for name, tensor in weights.items()}
    return weights


def reorder_optimizer_state(saved: dict[str, Any]) -> dict[int, Any]:
    """Formats 1 and 2 numbered the parameters with the decoder last, and kept SOAP's state in a separate list."""
    weights, optimizer = saved["weights"], saved["optimiser"]
    names = [name for name in weights if not name.endswith((".count", ".mean", ".variance"))]
    old_order = sorted(names, key=lambda name: name.startswith("decoder"))
    new_order = sorted(names, key=lambda name: ["encoder", "policy", "decoder", "critic"].index(name.split(".")[0]))
    state = {old_order[index]: entry for index, entry in optimizer["state"].items()}
    matrices = [k for k in old_order if weights[k].ndim > 1 and weights[k][0].numel() <= saved["settings"]["whiten"]]
    for name, (axes, covariance) in zip(matrices, optimizer.get("axes", []), strict=False):
        state[name] |= dict(axes=axes, covariance=covariance)
    return {new_order.index(name): entry for name, entry in state.items()}


def migrate_checkpoint(saved: dict[str, Any]) -> None:
    saved["settings"] = IMPLICIT_SETTINGS | saved["settings"]
    if saved["acbvae_format"] < 3:
        saved["weights"] = rename_weights(saved["weights"], FORMAT_2_PREFIXES)
        if "optimiser" in saved:
            saved["optimiser"] = {"state": reorder_optimizer_state(saved)}
    saved["settings"] = {RENAMED_SETTINGS.get(name, name): value for name, value in saved["settings"].items()}
    saved["weights"] = rename_weights(saved["weights"], FORMAT_3_PREFIXES)
    saved["weights"]["latent_effects"] = torch.eye(ActionCodec(saved["action_space"]).m)
    for entry in saved.get("optimiser", {}).get("state", {}).values():
        if "axes" in entry:
            entry["eigenvectors"] = entry.pop("axes")
    if "log" in saved:  # its columns had fixed positions, and the oldest logs lack the last one
        latent_columns = [f"kl{i + 1}" for i in range(saved["settings"]["latents"])]
        columns = ["step", "seconds", "return", "reconstruction", "kl", *latent_columns, "return_estimate"]
        saved["log_columns"] = columns[: saved["log"].shape[1]]
