"""Fill the Jinja2 templates of index.html and of the notebook view. Autoescaping keeps a user's text as text."""

from base64 import b64encode
from io import BytesIO
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from acbvae_kit.rendering import images, plots
from acbvae_kit.rendering.state_renderer import mark_changes
from acbvae_kit.report import latent_descriptions
from acbvae_kit.report.figures import Figures


def to_data_uri(image: bytes | Image.Image | np.ndarray) -> str:
    data = image if isinstance(image, bytes) else images.encode_png(image)
    return f"data:image/{'gif' if data.startswith(b'GIF') else 'png'};base64,{b64encode(data).decode()}"


def render_template(name: str, figures: Figures, **context: Any) -> str:
    loader = jinja2.PackageLoader("acbvae_kit.report")
    jinja = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    jinja.filters |= {"uri": to_data_uri, "decimal": plots.format_decimal, "number": plots.format_number}
    jinja.filters["size"] = lambda file: Image.open(BytesIO(file)).size
    jinja.globals |= {"plots": plots, "DPI": images.DPI, "ACTIVE_KL": latent_descriptions.ACTIVE_KL}
    return jinja.get_template(name).render(vars(figures) | context)


def create_card(figures: Figures, i: int) -> dict[str, Any]:
    """Return the content of latent i's card. Its slider selects one of the `frames`."""
    renderer, results, examples, tiles = figures.renderer, figures.results, figures.examples, figures.sweeps[i]
    frames: list[dict[str, Any]] = [{"value": value} for value in results["sweep_values"][f"mu{i + 1}"]]
    for k, (frame, tile) in enumerate(zip(frames, tiles, strict=True)):
        frame["image"] = tile if figures.agent.preprocessor.is_image else images.quantize_image(tile)
        if figures.agent.preprocessor.is_atari:
            frame["marked"] = mark_changes(tile, tiles[len(tiles) // 2])
        if not figures.agent.preprocessor.is_image:
            j = examples["spread"][i].argmax()
            frame["element"] = renderer.observation_names[j], examples["traversal"][i][k].flat[j]
        if "policy" in examples:
            action = examples["policy"][i][k]
            frame["bars"] = {renderer.action_names[j]: action[j] for j in figures.select_policy_actions(i)}
    policy = latent_descriptions.describe_policy_response(renderer, results, examples, i)
    return {"index": i, "frames": frames, "policy": policy}


def render_page(figures: Figures, answers: list[Any]) -> str:
    """Return index.html: one file that works offline."""
    agent, sample, codec = figures.agent, figures.sample, figures.agent.action_codec
    context: dict[str, Any] = {"answers": answers, "source": agent.settings.env or Path(agent.settings.data).name}
    # The policy's bars run from 0 to 1 for probabilities, and from −k to k for signed actions.
    lowest = -1 if codec.is_continuous else int(np.where(codec.is_ordinal, codec.start, 0).min())
    context["action_limits"] = lowest, max(-lowest, 1)
    context["cards"] = {i: create_card(figures, i) for i in figures.shown}
    if figures.shown:
        row = [figures.examples["start_row"]]
        real = agent.preprocessor.get_newest_obs(sample.data.obs[row])
        context["start_images"] = [figures.renderer.render_state(x[0]) for x in (real, agent.decode(sample.mu[row]))]
    return render_template("page.html", figures, **context)
