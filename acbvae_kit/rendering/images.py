"""Compose RGB arrays of shape (H, W, 3) into grids, and encode them as PNG or GIF files."""

import functools
import math
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

DPI = 150  # of the report's figures
FONT_SIZE = 21  # pixels: 10 points at DPI
MAX_FPS = 30  # browsers slow a GIF down if its frames are much shorter
Frames = Sequence[np.ndarray]


def encode_png(image: Figure | Image.Image | np.ndarray, dpi: int = 100) -> bytes:
    """Return the bytes of a PNG file. `dpi` applies only to a matplotlib figure."""
    file = BytesIO()
    if isinstance(image, Figure):
        image.savefig(file, format="png", dpi=dpi)
    else:
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, "png", compress_level=3)
    return file.getvalue()


def quantize_image(image: np.ndarray) -> Image.Image:
    """Reduce an image to a palette, which GIF requires and which makes a PNG smaller and faster to encode."""
    return Image.fromarray(image).quantize(64, Image.Quantize.FASTOCTREE)


def enlarge_image(image: np.ndarray, width: int) -> np.ndarray:
    """Repeat each pixel by the largest integer factor that keeps the image within `width`."""
    factor = max(1, width // max(image.shape[:2]))
    return image.repeat(factor, axis=1).repeat(factor, axis=0)


@functools.cache
def load_font(size: int, bold: bool) -> ImageFont.FreeTypeFont:
    path = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf")
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)


@functools.lru_cache(maxsize=2048)
def render_text(text: str, size: int = FONT_SIZE, color: str = "black", bold: bool = False) -> np.ndarray:
    """Render centered lines of text on white. An empty string gives an empty image."""
    font, lines, line_height = load_font(size, bold), text.splitlines(), round(1.25 * size)
    width = max((math.ceil(font.getlength(line)) + size // 2 for line in lines), default=0)
    image = Image.new("RGB", (width, line_height * len(lines)), "white")
    for row, line in enumerate(lines):
        ImageDraw.Draw(image).text((width / 2, row * line_height), line, color, font, anchor="ma")
    return np.array(image)


def tile_images(rows: Sequence[Frames], gap: int = 2, has_row_labels: bool = False) -> np.ndarray:
    """Arrange images of any size in a table on white. Cells are centered, and row labels are right-aligned."""
    heights = [max(cell.shape[0] for cell in row) + gap for row in rows]
    widths = [max(cell.shape[1] for cell in column) + gap for column in zip(*rows, strict=True)]
    canvas = np.full((sum(heights), sum(widths), 3), 255, np.uint8)
    for i, row in enumerate(rows):
        for j, cell in enumerate(row):
            top = sum(heights[:i]) + (heights[i] - cell.shape[0]) // 2
            left = sum(widths[:j]) + (widths[j] - cell.shape[1]) // (1 if has_row_labels and j == 0 else 2)
            canvas[top : top + cell.shape[0], left : left + cell.shape[1]] = cell
    return canvas


class Video:
    """Frames that are quantized once, for both the GIF file and the page's player."""

    def __init__(self, frames: Frames, fps: float) -> None:
        stride = math.ceil(fps / MAX_FPS)
        self.frames = [quantize_image(enlarge_image(frame, 200)) for frame in frames[::stride]]
        self.frame_ms = 1000 * stride / fps

    def encode(self) -> bytes:
        file = BytesIO()
        first, *rest = self.frames
        first.save(file, "gif", save_all=True, append_images=rest, duration=self.frame_ms, loop=0, optimize=False)
        return file.getvalue()


def create_video_grid(rows: Sequence[Sequence[Frames]], titles: Sequence[Sequence[str]], fps: float) -> Video:
    """Combine a table of equally long videos, each under its title. Every frame is kept, so `fps` is capped."""
    frames = []
    for t in range(len(rows[0][0])):
        cells = []
        for videos, names in zip(rows, titles, strict=True):
            cells += [[render_text(name, 13) for name in names], [enlarge_image(video[t], 200) for video in videos]]
        frames.append(tile_images(cells))
    return Video(frames, min(fps, MAX_FPS))
