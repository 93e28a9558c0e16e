"""Build pretrained/ and the figures in docs/.

    python -m experiments.build_artifacts HalfCheetah-v4 backflip figures

An agent's name trains that agent, or reuses its finished run in experiments/runs/.
"""

import contextlib
import re
import shutil
import sys
import tempfile
from pathlib import Path

from PIL import Image

import acbvae
import govern
from acbvae_kit.data import checkpoints
from acbvae_kit.steering.schedules import hash_agent
from experiments.reproduce import train_run
from experiments.result_store import DIRECTORY
from traverse import traverse

PRETRAINED, FIGURES = DIRECTORY.parent / "pretrained", DIRECTORY.parent / "docs" / "pictures"
CHEETAH = PRETRAINED / "HalfCheetah-v4.pt"
AGENT_SEEDS = {"HalfCheetah-v4": 0, "DSpritesColor-v0": 1, "DSprites-v0": 1, "Breakout": 0}


def build_agent(name: str) -> None:
    """Save a run without its optimizer state."""
    path = train_run(name, AGENT_SEEDS[name])
    kept = {key: x for key, x in checkpoints.read_checkpoint(path).items() if key.startswith(("log", "code"))}
    checkpoints.save_checkpoint(PRETRAINED / f"{name}.pt", acbvae.load(path), **kept)


def build_schedules() -> None:
    """Search for the back-flip, and assign lift.json, which is written by hand, to the current cheetah."""
    govern.run_command(CHEETAH, out=Path("flip"), search="backflip", seed=1)  # seed 0 lands less often
    shutil.copy("flip/backflip.json", PRETRAINED)
    shutil.copy("flip/governed.gif", FIGURES / "backflip.gif")
    lift = PRETRAINED / "lift.json"
    lift.write_text(re.sub(r'(?<="agent": ")\w+', hash_agent(acbvae.load(CHEETAH)), lift.read_text()))


def save_thumbnail(source: str, name: str, width: int) -> None:
    image = Image.open(source).convert("RGB")
    image.thumbnail((width, image.height))
    image.quantize(256, Image.Quantize.FASTOCTREE).save(FIGURES / name, optimize=True)


def build_figures() -> None:
    traverse(CHEETAH, out="cheetah")
    save_thumbnail("cheetah/effects.png", "effects.png", 900)
    save_thumbnail("cheetah/heatmap.png", "heatmap.png", 900)
    for name in ("DSprites-v0", "Breakout"):
        traverse(PRETRAINED / f"{name}.pt", out=name)
        save_thumbnail(f"{name}/traversal.png", f"{name}.png", 800)
    govern.run_command(PRETRAINED / "DSpritesColor-v0.pt", out=Path("heart"), set=["mu1=1", "mu3=-1"])
    shutil.copy("heart/promise.gif", FIGURES / "heart.gif")
    govern.run_command(CHEETAH, out=Path("lift"), schedule=PRETRAINED / "lift.json")
    save_thumbnail("lift/compare.png", "lift.png", 1200)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for name in sys.argv[1:] or [*AGENT_SEEDS, "backflip", "figures"]:
            if name in AGENT_SEEDS:
                build_agent(name)
            else:
                {"backflip": build_schedules, "figures": build_figures}[name]()
