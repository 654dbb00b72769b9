"""Composes a video frame from the env's image and a chart."""

import functools
import math

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from bellmax.visualization.charts import Bar, Chart

_BACKGROUND, _TRACK, _TEXT, _DIM_TEXT = (24, 26, 32), (44, 48, 58), (236, 238, 242), (140, 146, 158)
_BAR, _HIGHLIGHT = (92, 140, 204), (255, 184, 56)
_MARGIN, _LINE_HEIGHT, _NAME_WIDTH, _TRACK_WIDTH, _VALUE_WIDTH = 14, 22, 114, 140, 72
_PANEL_WIDTH = 2 * _MARGIN + _NAME_WIDTH + _TRACK_WIDTH + _VALUE_WIDTH
_HEADER_LINES = 3
_MIN_IMAGE_SIZE, _MAX_IMAGE_SIZE = 400, 1000  # of the longer side, in pixels
_FONT = ImageFont.load_default(14)
_Color = tuple[int, int, int]


class Canvas:
    """Draws frames of a fixed size, derived from the first image `pixels` [height, width, ...] and `bar_count`."""

    def __init__(self, pixels: np.ndarray | None, bar_count: int) -> None:
        self._image_size = width, height = (0, 0) if pixels is None else _fit_image_size(*pixels.shape[:2])
        sides = width + _PANEL_WIDTH, max(height, 2 * _MARGIN + (_HEADER_LINES + bar_count) * _LINE_HEIGHT)
        self._size = sides[0] + sides[0] % 2, sides[1] + sides[1] % 2  # H.264 requires even dimensions

    def draw_frame(self, pixels: np.ndarray | None, status: str, chart: Chart) -> Image.Image:
        frame = Image.new("RGB", self._size, _BACKGROUND)
        width, height = self._image_size
        if pixels is not None and width:
            image = Image.fromarray(pixels)
            resampling = Image.Resampling.BOX if image.width > width else Image.Resampling.NEAREST
            frame.paste(image.resize(self._image_size, resampling), (0, (frame.height - height) // 2))
        left = width + _MARGIN
        _draw_text(frame, left, _MARGIN, status, _TEXT)
        _draw_text(frame, left, _MARGIN + 3 * _LINE_HEIGHT // 2, chart.title, _DIM_TEXT)
        for row, bar in enumerate(chart.bars):
            _draw_bar(frame, left, _MARGIN + (_HEADER_LINES + row) * _LINE_HEIGHT, bar)
        return frame


def _fit_image_size(height: int, width: int) -> tuple[int, int]:
    """Return the scaled (width, height). Upscaling uses an integer factor, which keeps pixels sharp."""
    max_side = max(width, height)
    scale = _MAX_IMAGE_SIZE / max_side if max_side > _MAX_IMAGE_SIZE else math.ceil(_MIN_IMAGE_SIZE / max_side)
    return math.ceil(width * scale), math.ceil(height * scale)


def _draw_bar(frame: Image.Image, left: int, top: int, bar: Bar) -> None:
    is_masked = bar.value == -math.inf
    color = _DIM_TEXT if is_masked else _HIGHLIGHT if bar.is_chosen else _TEXT
    if bar.is_chosen:
        frame.paste(_HIGHLIGHT, (left - 9, top + 6, left - 4, top + 11))
    _draw_text(frame, left, top, bar.name, color, _NAME_WIDTH - 4)
    left += _NAME_WIDTH
    if is_masked:
        _draw_text(frame, left, top, "masked", color)
        return
    start, stop = (left + round(fraction * (_TRACK_WIDTH - 2)) for fraction in bar.span)
    frame.paste(_TRACK, (left, top + 1, left + _TRACK_WIDTH, top + 17))
    frame.paste(_HIGHLIGHT if bar.is_chosen else _BAR, (start, top + 1, stop + 2, top + 17))
    _draw_text(frame, left + _TRACK_WIDTH + 8, top, f"{bar.value:.4g}", color)


def _draw_text(frame: Image.Image, left: int, top: int, text: str, color: _Color, width: int = _PANEL_WIDTH) -> None:
    """Draw `text` from cached glyphs, because text layout would dominate the frame time."""
    x = 0.0
    for char in text:
        mask, advance = _render_glyph(char)
        if x + advance > width:
            return
        frame.paste(color, (left + round(x), top), mask)
        x += advance


@functools.cache
def _render_glyph(char: str) -> tuple[Image.Image, float]:
    mask = Image.new("L", (_LINE_HEIGHT, _LINE_HEIGHT))
    ImageDraw.Draw(mask).text((0, 0), char, 255, _FONT)
    return mask, _FONT.getlength(char)
