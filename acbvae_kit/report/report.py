"""The return value of `traverse`: its results, and the figures and page that are drawn from them on demand."""

import json
import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from acbvae import Agent
from acbvae_kit import files, runtime
from acbvae_kit.evaluation.evaluation_set import EvaluationSet
from acbvae_kit.rendering.state_renderer import StateRenderer
from acbvae_kit.report import latent_descriptions, page, verdicts
from acbvae_kit.report.figures import MAX_ROWS, Examples, Figures


def select_shown_latents(agent: Agent, results: dict[str, Any]) -> list[int]:
    """Return the indices of the mapped latents and then of those with the highest KL, up to MAX_ROWS."""
    rank = np.where(np.arange(agent.n) < agent.num_mapped, -np.inf, -results["latents"]["kl"])
    return sorted(np.argsort(rank, kind="stable")[:MAX_ROWS].tolist())


class Report:
    """`results` is the content of results.json, `summary` states it in words, and `figures` maps names to files."""

    def __init__(
        self, agent: Agent, sample: EvaluationSet, results: dict[str, Any], examples: Examples, predict: Callable
    ) -> None:
        self.agent, self.sample, self.examples, self.predict_open_loop = agent, sample, examples, predict
        self.renderer, self.displayed_cell = StateRenderer(agent), -1
        self.results: dict[str, Any] = json.loads(files.format_json(results))
        self.answers = latent_descriptions.create_answers(self.renderer, self.results)
        self.summary = verdicts.format_answers(self.answers)

    def __repr__(self) -> str:
        return "\n".join(self.summary)

    @cached_property
    def drawn(self) -> Figures:
        with runtime.configure_torch(self.agent, self.sample.seed):
            return Figures(self.renderer, self.sample, self.results, self.examples, self.predict_open_loop)

    @property
    def figures(self) -> dict[str, bytes]:
        return self.drawn.files

    def render_files(self) -> dict[str, bytes]:
        return self.figures | {"index.html": page.render_page(self.drawn, self.answers).encode()}

    def _repr_html_(self) -> str:
        return page.render_template("notebook.html", self.drawn, answers=self.answers)

    def show(self) -> None:
        """In a notebook, display the summary and figures, at most once per cell. Elsewhere, do nothing."""
        shell: Any = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if hasattr(shell, "kernel") and shell.execution_count != self.displayed_cell:
            self.displayed_cell = shell.execution_count
            bundle = {"text/html": self._repr_html_(), "text/plain": repr(self)}
            sys.modules["IPython.display"].display(bundle, raw=True)

    def _ipython_display_(self) -> None:
        self.show()
        if self.displayed_cell < 0:  # IPython in a terminal
            print(self)
