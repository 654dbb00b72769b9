"""Matplotlib helpers shared by lessons and reports."""

import io
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from bellmax.generated_files import make_png_metadata

# The colorblind-safe palette of Okabe and Ito.
COLORS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555"


def draw_confidence_band(axes: Axes, x: np.ndarray, band: Any, color: str, label: str | None, style: str = "-") -> None:
    """Plot `band`, a (center, low, high) triple of arrays shaped like `x`, as a line in a shaded interval."""
    center, low, high = band
    axes.fill_between(x, low, high, color=color, alpha=0.2, linewidth=0)
    axes.plot(x, center, style, color=color, label=label)


def render_png(figure: Figure) -> bytes:
    """Render `figure` as PNG bytes that carry the generated-file marker."""
    canvas, file = FigureCanvasAgg(figure), io.BytesIO()
    canvas.draw()
    # Palette quantization reduces the file size to a third.
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE)
    image.save(file, "png", pnginfo=make_png_metadata(), dpi=(figure.dpi, figure.dpi))
    return file.getvalue()
