"""Checkpoint I/O. A checkpoint holds only tensors and plain data, and is read with torch's restricted unpickler."""

import os
import warnings
import zipfile
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from acbvae_kit import files
from acbvae_kit.data.migrations import migrate_checkpoint
from acbvae_kit.errors import UserError
from acbvae_kit.nn.introspection import create_probe_inputs, inspect_behavior
from acbvae_kit.nn.layers import inference
from acbvae_kit.nn.preprocessing import ActionCodec, ObservationPreprocessor
from acbvae_kit.settings import Settings

FORMAT = 4


@inference
def compute_fingerprint(agent: Any) -> Tensor:
    """Return the prediction for one fixed input. Weights can fit an edited model and yet mean something else in it."""
    prediction = agent(*create_probe_inputs(agent)).next_s.flatten()
    return prediction[:: len(prediction) // 1024 + 1].cpu().contiguous()


def move_to_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: move_to_cpu(item) for key, item in value.items()}
    return value.cpu() if isinstance(value, Tensor) else value


def save_checkpoint(path: Path, agent: Any, **training_state: Any) -> None:
    settings = agent.settings.to_dict()
    if data_path := settings["data"]:  # an absolute path would reveal the user's name, and break when files move
        is_same_drive = Path(data_path).anchor == path.resolve().anchor
        relative_path = os.path.relpath(data_path, path.resolve().parent) if is_same_drive else Path(data_path).name
        settings["data"] = Path(relative_path).as_posix()
    contents = {
        "acbvae_format": FORMAT,
        "settings": settings,
        "observation_space": agent.preprocessor.space,
        "action_space": agent.action_codec.space,
        "source_identity": agent.source_identity,
        "weights": agent.state_dict(),
        "fingerprint": compute_fingerprint(agent),
    }
    torch.save(move_to_cpu(contents | training_state), buffer := BytesIO())
    files.write_atomically(path, buffer.getvalue())


def read_checkpoint(path: str | PathLike[str]) -> dict[str, Any]:
    """Return a checkpoint's contents in the current format, with validated settings. No model is constructed."""
    try:
        with zipfile.ZipFile(path) as archive:
            if corrupt_member := archive.testzip():  # torch.load does not verify the archive's checksums
                raise zipfile.BadZipFile(corrupt_member)
        saved = torch.load(path, map_location="cpu", weights_only=True)
        if not (is_newer := saved["acbvae_format"] > FORMAT):
            if saved["acbvae_format"] < FORMAT:
                migrate_checkpoint(saved)
            values, weights = dict(saved["settings"]), {name: x.detach() for name, x in saved["weights"].items()}
            ObservationPreprocessor(saved["observation_space"]), ActionCodec(saved["action_space"])
            if values["data"]:
                values["data"] = os.path.join(Path(path).resolve().parent, values["data"])
    except FileNotFoundError:
        raise UserError(f"There is no checkpoint at {path}. train.py writes one.") from None
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # a corrupt file can raise any type
        if isinstance(error, MemoryError) or "allocate" in str(error):
            raise UserError(f"There is not enough free memory to load {path}.") from error
        raise UserError(f"{path} is not an acbvae checkpoint, or it is corrupt.") from error
    if is_newer:
        raise UserError(f"{path} was written by a newer acbvae. Update this one to open it.")
    try:
        return saved | {"settings": Settings.from_dict(values), "weights": weights}
    except UserError as error:
        raise UserError(f"{path} has an invalid setting: {error}") from error


def restore_weights(agent: Any, saved: dict[str, Any], path: str | PathLike[str]) -> None:
    """Load `saved` into `agent`, and check that the model's code still matches it."""
    in_file, in_code = ({name: tuple(x.shape) for name, x in d.items()} for d in (saved["weights"], agent.state_dict()))
    for name in in_file | in_code:
        if in_file.get(name) != in_code.get(name):
            raise UserError(
                f"{path} does not fit the model's code: {name} is {in_file.get(name, 'absent')} in the file and "
                f"{in_code.get(name, 'absent')} in the code.\nUndo your edit, or move it to a subclass of Agent."
            )
    agent.load_state_dict(saved["weights"])
    agent.source_identity = saved.get("source_identity", "")
    inspect_behavior(agent)
    if "fingerprint" in saved and not torch.allclose(saved["fingerprint"], compute_fingerprint(agent), 0.01, 0.02):
        warnings.warn(
            f"The model's code has changed since {path} was trained, so its predictions are not the ones it learned. "
            "Train again, or move your edit to a subclass of Agent.",
            stacklevel=3,
        )
