"""Charts as PNG files. Only line charts use matplotlib: Pillow draws the others many times faster."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure
from PIL import ImageColor

from acbvae_kit.rendering.images import DPI, FONT_SIZE, Frames, encode_png, enlarge_image, render_text, tile_images

MAPPED_COLOR, UNMAPPED_COLOR = "#c8500a", "#4a6785"  # of the two kinds of latent, in every figure
LINE_STYLES = {"color": [*TABLEAU_COLORS] * 2, "linestyle": ["-"] * 10 + ["--"] * 10}
# Start from matplotlib's defaults, so that `rc_context(STYLE)` overrides any style that the user has set.
STYLE: Any = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
STYLE |= {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}


def format_number(x: float) -> str:
    """Format with three significant digits, or as an integer from 100 up."""
    return (f"{x:,.0f}" if abs(x) >= 100 else f"{x:z.3g}").replace("-", "−")


def format_decimal(x: float) -> str:
    return f"{x:z.2f}".replace("-", "−")


def render_grid(tiles: Sequence[Frames], rows: Sequence[str], columns: Sequence[str], mapped_count: int) -> np.ndarray:
    """Render a table of images with row and column labels. The first `mapped_count` rows are labeled in orange."""
    header = [render_text(textwrap.fill(name.replace("_", " "), 9, break_long_words=False)) for name in ["", *columns]]
    labels = [render_text(name, color=MAPPED_COLOR if i < mapped_count else "black") for i, name in enumerate(rows)]
    body = [[label, *row] for label, row in zip(labels, tiles, strict=True)]
    return tile_images([header, *body], gap=4, has_row_labels=True)


def encode_panels(panels: Mapping[str, np.ndarray], column_count: int = 1) -> bytes:
    """Encode images, each under its title, in `column_count` columns."""
    cells = [tile_images([[render_text(title, bold=True)], [panel]], gap=6) for title, panel in panels.items()]
    cells += [render_text("")] * (-len(cells) % column_count)
    rows = [cells[i : i + column_count] for i in range(0, len(cells), column_count)]
    return encode_png(tile_images(rows, gap=18, has_row_labels=column_count == 1))  # right-aligned columns line up


def plot_image_grid(
    tiles: Sequence[Frames], rows: Sequence[str], columns: Sequence[str], title: str, mapped_count: int = 0
) -> bytes:
    tiles = [[enlarge_image(tile, 170 if len(columns) > 5 else 260) for tile in row] for row in tiles]
    return encode_panels({title: render_grid(tiles, rows, columns, mapped_count)})


def plot_video_frames(videos: Sequence[Frames], names: Sequence[str], title: str, frames: int) -> bytes:
    """Plot `frames` evenly spaced frames of each video, one video per row."""
    times = np.linspace(0, len(videos[0]) - 1, frames).round().astype(int)
    return plot_image_grid([[video[t] for t in times] for video in videos], names, [f"step {t}" for t in times], title)


def map_colors(values: np.ndarray) -> np.ndarray:
    """Map −1 to red, 0 to white, 1 to blue and 3 to purple. Purple keeps large values from washing out the rest."""
    colors = [(190, 50, 30), (255, 255, 255), (158, 202, 225), (21, 96, 168), (77, 0, 75)]
    return np.stack([np.interp(values, [-1, 0, 0.5, 1, 3], x) for x in np.transpose(colors)], axis=-1).astype(np.uint8)


class HeatMap(NamedTuple):
    """One table of numbers. The page shows it as HTML, with headers that stay in view."""

    title: str
    values: np.ndarray
    rows: Sequence[str]
    columns: Sequence[str]
    mapped_count: int
    scale: float  # the value that is full blue

    def list_cells(self) -> list[list[tuple[str, list[int], bool]]]:
        """Return each cell's text, its RGB color, and whether that color is dark enough to need white text."""
        rows = zip(self.values, map_colors(self.values / (self.scale or 1)).tolist(), strict=True)
        return [[(format_decimal(x), rgb, rgb[1] < 125) for x, rgb in zip(*row, strict=True)] for row in rows]

    def render(self) -> np.ndarray:
        def render_cell(text: str, rgb: list[int], is_dark: bool) -> np.ndarray:
            ink = 1 - tile_images([[render_text(text)], [np.zeros((0, 84, 3))]], gap=4) / 255  # 84 pixels wide or more
            return (ink * 255 * is_dark + (1 - ink) * rgb).astype(np.uint8)

        tiles = [[render_cell(*cell) for cell in row] for row in self.list_cells()]
        return render_grid(tiles, self.rows, self.columns, self.mapped_count)


def render_bars(
    names: Sequence[str], values: Any, limits: tuple[float, float], highlighted: Any = (), size: int = FONT_SIZE
) -> np.ndarray:
    """Render a labeled horizontal bar from 0 to each value. The bars at the indices `highlighted` are orange."""
    rows, (low, high) = [], limits
    for i, (name, value) in enumerate(zip(names, values, strict=True)):
        track = np.full((size, 9 * size, 3), 236, np.uint8)
        start, end = np.interp(sorted([0, np.nan_to_num(value)]), [low, high], [0, 9 * size - 1]).astype(int)
        track[:, start : end + 1] = ImageColor.getrgb(MAPPED_COLOR if i in highlighted else UNMAPPED_COLOR)
        rows.append([render_text(name, size), track])
    return tile_images(rows, gap=size // 4, has_row_labels=True)


def plot_bars(
    charts: Mapping[str, Any], rows: Sequence[str], mapped_count: int, extents: Sequence[float] = ()
) -> bytes:
    """Plot bar charts with the same rows. Each axis runs from 0 to at least that chart's entry in `extents`."""
    panels = {}
    for (title, values), extent in zip(charts.items(), extents or [0] * len(charts), strict=True):
        ends = [0, extent, *np.nan_to_num(values)]
        names = [row if np.isnan(x) else f"{row}:  {format_number(x)}" for row, x in zip(rows, values, strict=True)]
        panels[title] = render_bars(names, values, (min(ends), max(ends) + 1e-12), range(mapped_count))
    return encode_panels(panels, len(charts) if len(rows) > 6 else math.ceil(len(charts) / 2))  # tall ones in a row


def create_subplots(rows: int, columns: int, width: float, height: float, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options).ravel()


@matplotlib.rc_context(STYLE)
def plot_lines(
    x: np.ndarray, charts: dict[str, np.ndarray], names: Sequence[str], labels: tuple[str, str], mapped_count: int = 0
) -> bytes:
    """Plot line charts on one scale that includes 0. A chart has a row for each `x` and a column for each name."""
    row_count = math.ceil(len(charts) / (6 if len(charts) > 8 else 4))
    column_count, legend_width = math.ceil(len(charts) / row_count), 0.9 + 0.08 * max(map(len, names))
    width, height = max(1.5 * column_count, 5) + 1 + legend_width, max(1.5 * row_count + 1, 3.2, 0.23 * len(names[:20]))
    # The margins are set in inches, because an automatic layout would draw every chart twice.
    figure = Figure(figsize=(width, height))
    figure.subplots_adjust(1 / width, 0.65 / height, 1 - legend_width / width, 1 - 0.35 / height, hspace=0.35)
    grid = figure.add_gridspec(row_count, column_count)
    for i, (title, values) in enumerate(charts.items()):
        axes = figure.add_subplot(grid[i], sharey=figure.axes[0] if i else None)
        axes.set_prop_cycle(**LINE_STYLES)
        axes.plot(x, values)
        axes.update_datalim([(x[0], 0)])
        axes.set_title(title, fontsize=10, y=1, color=MAPPED_COLOR if i < mapped_count else "black")
        axes.xaxis.set_visible(i + column_count >= len(charts))
        axes.yaxis.set_visible(i % column_count == 0)
    figure.legend(figure.axes[0].lines[:20], names[:20], loc="center right", frameon=False)
    figure.supxlabel(labels[0], fontsize=10)
    figure.supylabel(labels[1], fontsize=10)
    return encode_png(figure, DPI)
