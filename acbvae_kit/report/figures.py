"""Draw the report's figures from traverse.py's results. templates/captions.html says how to read each one."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from acbvae_kit.evaluation.action_effects import reduce_channels
from acbvae_kit.evaluation.evaluation_set import EvaluationSet
from acbvae_kit.evaluation.rollouts import limit_row_count, make_eval_policy, record_rollout
from acbvae_kit.rendering import images, plots
from acbvae_kit.rendering.plots import HeatMap, format_decimal
from acbvae_kit.rendering.state_renderer import StateRenderer, mark_changes
from acbvae_kit.report import latent_descriptions, verdicts

MAX_ROWS, MAX_COLUMNS = 36, 48  # latents and observation elements in a figure; results.json has them all
Examples = dict[str, Any]  # the states behind the figures


class Figures:
    """`files` holds every figure by file name. The page also uses `sweeps`, `heat_maps` and `videos`."""

    def __init__(
        self, renderer: StateRenderer, sample: EvaluationSet, results: Any, examples: Examples, predict: Callable
    ) -> None:
        self.renderer, self.sample, self.results, self.examples = renderer, sample, results, examples
        self.agent, self.mapped_count = renderer.agent, renderer.agent.num_mapped
        self.files: dict[str, bytes] = {}
        self.heat_maps: dict[str, list[HeatMap]] = {}
        self.videos: dict[str, images.Video] = {}
        self.sweeps = {i: renderer.render_sweep(states) for i, states in examples["traversal"].items()}
        self.shown, self.names = [*self.sweeps], [renderer.latent_names[i] for i in self.sweeps]
        self.descriptions = {i: latent_descriptions.describe_latent(renderer, results, examples, i) for i in self.shown}
        is_active = np.array(results["latents"]["kl"]) >= latent_descriptions.ACTIVE_KL
        is_active[: self.mapped_count] = True
        effective = [i for i in self.shown if self.descriptions[i].has_effect and is_active[i]]
        self.effective = effective or self.shown[: self.mapped_count or 4]  # never fold every latent away
        self.draw_action_effects()
        if self.sweeps:
            self.draw_traversals()
        if self.sweeps and "dci" in results:
            self.draw_factors(results["dci"])
        self.draw_predictions()
        if "error_by_horizon" in results:
            self.draw_open_loop(results["error_by_horizon"])
        if self.agent.settings.has_policy:
            self.draw_policy(results["audit"])
            self.record_videos(predict)
        self.files |= {name: video.encode() for name, video in self.videos.items()}

    def add_heat_maps(self, file: str, columns: Sequence[str], *tables: tuple[str, Any, Sequence[str], int]) -> None:
        """Add (title, values, row names, mapped count) tables on one color scale, which the first two set."""
        arrays = [np.array(values, float).reshape(len(values), -1)[: len(rows)] for _, values, rows, _ in tables]
        sizes = abs(np.vstack(arrays[:2])).max(0)
        kept = np.sort(np.argsort(-sizes, kind="stable")[:MAX_COLUMNS])
        self.heat_maps[file] = [
            HeatMap(title, values[:, kept], rows[: len(values)], [columns[j] for j in kept], count, sizes.max())
            for (title, _, rows, count), values in zip(tables, arrays, strict=True)
        ]
        self.files[file] = plots.encode_panels({table.title: table.render() for table in self.heat_maps[file]})

    def render_maps(self, maps: np.ndarray, scale: float) -> list[np.ndarray]:
        """Color each pixel by its channel of largest magnitude. The square root brings out faint values."""
        positive, negative = (reduce_channels(self.agent, x) for x in (maps, -maps))
        values = np.where(positive >= negative, positive, -negative) / (scale or 1)
        tiles = plots.map_colors(np.sign(values) * np.sqrt(abs(values)))
        return [np.pad(images.enlarge_image(x, 200), [(1, 1), (1, 1), (0, 0)], constant_values=170) for x in tiles]

    def draw_action_effects(self) -> None:
        names, keys = self.renderer.action_names[:MAX_ROWS], ("real", "predicted")
        if not self.agent.preprocessor.is_image:
            tables = [(f"{x.title()} effect of each action", self.results["action_effects"][x], names, 0) for x in keys]
            self.add_heat_maps("effects.png", self.renderer.observation_names, *tables)
        else:
            maps = np.array([self.examples["action_effects"][key][:MAX_ROWS] for key in keys])
            tiles = [self.render_maps(x, abs(maps).max()) for x in maps]
            self.files["effects.png"] = plots.plot_image_grid(tiles, keys, names, "Effect of each action")

    def select_policy_actions(self, i: int) -> list[int]:
        """Return up to six actions to show beside latent i's sweep: its own, and those that respond most."""
        changes = np.ptp(self.examples["policy"][i], axis=0)
        if i < self.mapped_count:
            changes[i] = np.inf
        return sorted(np.argsort(-changes, kind="stable")[:6].tolist())

    def render_strip(self, i: int) -> list[np.ndarray]:
        """Return latent i's tiles. Atari frames have their changes marked, and the policy's probabilities below."""
        tiles = self.sweeps[i]
        if not (self.agent.preprocessor.is_atari and "policy" in self.examples):
            return tiles
        actions = self.select_policy_actions(i)
        names = [self.renderer.action_names[j] for j in actions]
        own = [actions.index(i)] if i < self.mapped_count else []
        bars = [plots.render_bars(names, p[actions], (0, 1), own, size=16) for p in self.examples["policy"][i]]
        frames = [images.enlarge_image(mark_changes(tile, tiles[len(tiles) // 2]), 260) for tile in tiles]
        return [images.tile_images([[frame], [x]], gap=6) for frame, x in zip(frames, bars, strict=True)]

    def draw_traversals(self) -> None:
        renderer, statistics, m = self.renderer, self.results["latents"], self.mapped_count
        mapped = [i for i in self.effective if i < m]
        unmapped = sorted({*self.effective} - {*mapped}, key=lambda i: -statistics["kl"][i])
        rows = mapped + sorted(unmapped[: 3 if mapped else 8])
        ranges = [[*map(format_decimal, self.results["sweep_values"][f"mu{i + 1}"])] for i in rows]
        labels = [f"{renderer.latent_names[i]}\n{x[0]} to {x[-1]}" for i, x in zip(rows, ranges, strict=True)]
        stride = 1 if len(self.sweeps[rows[0]][0]) <= 64 else 2  # large tiles: show five of the nine
        tiles = [self.render_strip(i)[::stride] for i in rows]
        columns = ["lowest", *[""] * 3, "own μ", *[""] * 3, "highest"]
        title = f"Decoded sweeps of {len(rows)} of the {self.agent.n} latents"
        self.files["traversal.png"] = plots.plot_image_grid(tiles, labels, columns[::stride], title, len(mapped))

        titles = {"KL (nats)": "kl", "Mean σ": "sigma", "Standard deviation of μ": "mu_std"}
        charts = {title: np.take(statistics[key], self.shown).round(3) for title, key in titles.items()}
        self.files["latents.png"] = plots.plot_bars(charts, self.names, m, [1, 1, 1])

        spread = self.examples["spread"][self.shown]
        if self.agent.preprocessor.is_image:
            maps = dict(zip(self.names, self.render_maps(spread, spread.max()), strict=True))
            self.files["changes.png"] = plots.encode_panels(maps, min(len(maps), 5))
            return
        tables = [
            ("Decoder: each mapped latent swept", spread[:m], self.names[:m], m),
            ("Environment: each action swept", self.results.get("simulator_spread", []), renderer.action_names[:m], 0),
            ("Decoder: each unmapped latent swept", spread[m:], self.names[m:], 0),
        ]
        self.add_heat_maps("heatmap.png", renderer.observation_names, *(x for x in tables if len(x[1]) and x[2]))

    def draw_factors(self, dci: dict[str, Any]) -> None:
        names = [latent_descriptions.get_factor_name(self.renderer, j) for j in range(len(dci["informativeness"]))]
        table = "DCI importance", np.array(dci["importance"])[self.shown], self.names, self.mapped_count
        self.add_heat_maps("importance.png", names, table)
        charts = {"Normalized error (0 is perfect, 1 is chance)": dci["informativeness"]}
        self.files["factors.png"] = plots.plot_bars(charts, names, 0, [1])

    def draw_predictions(self) -> None:
        agent, sample, names, charts = self.agent, self.sample, verdicts.PREDICTORS, {}
        regions = {"": ", whole frame" if agent.preprocessor.is_image else "", "_on_changes": ", changed pixels"}
        tests = {"random_action_error": "Random actions"}
        if agent.settings.has_policy or not agent.env:  # otherwise the recorded actions are the random ones
            tests["prediction_error"] = "Recorded actions"
        for (key, actions), (suffix, pixels) in itertools.product(tests.items(), regions.items()):
            if errors := self.results.get(key + suffix):
                charts[f"{actions}{pixels}: MSE"] = [errors[name] for name in names]
        self.files["prediction.png"] = plots.plot_bars(charts, [*names.values()], 1)
        if agent.preprocessor.is_image:  # for each action dimension, one real transition in which it dominates
            indices = sample.sample_indices(len(sample.mu))
            a = agent.action_codec.to_vector(sample.data.action[indices]).numpy()
            rows = sample.data.select_rows(indices[(2 * a - abs(a).sum(1, keepdims=True)).argmax(0)[:MAX_ROWS]])
            before, after = map(agent.preprocessor.get_newest_obs, (rows.obs, rows.next_obs))
            tiles = self.render_rows(before, agent.predict(rows.obs, rows.action), after)
            labels = ["real,\nbefore", "predicted,\nafter", "real,\nafter"]
            self.files["actions.png"] = plots.plot_image_grid(tiles, labels, self.renderer.action_names[:MAX_ROWS], "")

    def render_rows(self, *rows: np.ndarray) -> list[list[np.ndarray]]:
        return [[self.renderer.render_state(state) for state in row] for row in rows]

    def draw_open_loop(self, errors: dict[str, list[float]]) -> None:
        tiles, labels = self.render_rows(*self.examples["rollout"]), ["real", "predicted"]
        steps = np.arange(1, len(tiles[0]) + 1)
        columns = [f"t + {k}" for k in steps[:8]]
        self.files["rollout.png"] = plots.plot_image_grid([row[:8] for row in tiles], labels, columns, "")
        self.videos["rollout.gif"] = images.create_video_grid([tiles], [labels], fps=4)
        chart, names = np.transpose([*errors.values()]), [verdicts.PREDICTORS[name] for name in errors]
        self.files["horizon.png"] = plots.plot_lines(steps, {"": chart}, names, ("steps ahead", "mean squared error"))

    def draw_policy(self, audit: dict[str, Any]) -> None:
        returns = verdicts.list_ablation_returns(audit)
        self.files["channels.png"] = plots.plot_bars({"Mean return": [*returns.values()]}, [*returns], 1)
        if not self.sweeps:
            return
        charts = dict(zip(self.names, map(np.array, self.results["policy_response"].values()), strict=True))
        x = np.linspace(-1, 1, len(self.sweeps[self.shown[0]]))
        labels = "position in the sweep (0 is the state's own μ)", "mean action or probability"
        self.files["policy.png"] = plots.plot_lines(x, charts, self.renderer.action_names, labels, self.mapped_count)
        if audit["frozen"]:
            charts = {"Effect on the decoded state": np.take(self.results["latents"]["spread"], self.shown).round(3)}
            charts[f"Return if ablated (intact: {plots.format_number(audit['free'])})"] = [*audit["frozen"].values()]
            self.files["audit.png"] = plots.plot_bars(charts, self.names, self.mapped_count, [0, audit["free"]])

    def record_videos(self, predict_open_loop: Callable) -> None:
        agent, fps = self.agent, self.renderer.fps
        length = limit_row_count(agent, int(np.clip(6 * fps, 120, 200)))
        run = record_rollout(agent, make_eval_policy(agent), 1, length, self.sample.seed, self.renderer.render_frame)
        self.videos["agent.gif"] = images.Video(run.frames, fps)
        if agent.preprocessor.is_image:  # cut the rollout into segments, and predict them all in one batch
            horizon = min(len(self.examples["rollout"][0]), length)
            data = run.data.select_rows(slice(length - length % horizon))
            rows = np.arange(len(data.obs)).reshape(-1, horizon).T  # (horizon, segments)
            open_loop = np.concatenate(predict_open_loop(agent, data.obs[rows[0]], data.action[rows]).swapaxes(0, 1))
            real, one_step = agent.preprocessor.get_newest_obs(data.next_obs), agent.predict(data.obs, data.action)
            titles = ["real", "1 step ahead", f"up to {horizon} steps ahead"]
            tiles = self.render_rows(real, one_step, open_loop)
            self.videos["game.gif"] = images.create_video_grid([tiles], [titles], fps)
