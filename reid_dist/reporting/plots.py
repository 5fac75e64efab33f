"""Encodes charts and images as data URIs, so that a report is a single file."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image
from PIL.Image import Resampling

COLORS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#64748b")
_STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#94a3b8",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e2e8f0",
    "legend.frameon": False,
    "axes.prop_cycle": f"cycler(color={list(COLORS)})",
    "text.parse_math": False,  # labels contain user-supplied text
    "svg.fonttype": "none",  # the browser renders the text, and has fonts for every script
}


class Chart:
    """Holds the `axes` to draw on and, after the `create_chart` context exits, the rendered `uri`."""

    axes: Axes
    uri: str


@contextmanager
def create_chart(x_label: str, y_label: str, size: tuple[float, float] = (4.6, 2.9)) -> Iterator[Chart]:
    """Yield a `Chart` in the report style, and render it to SVG on exit."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # matplotlib's font only measures the text
        figure = Figure(size, layout="constrained")
        chart = Chart()
        chart.axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
        yield chart
        figure.savefig(svg := io.BytesIO(), format="svg")
    chart.uri = _encode_data_uri("image/svg+xml", svg.getvalue())


def render_line_chart(lines: Mapping[str, tuple[Sequence[float], Sequence[float]]], x_label: str, y_label: str) -> str:
    """Plot `lines`, which maps each legend label to (x, y) values, and return the chart's data URI."""
    with create_chart(x_label, y_label) as chart:
        handles = [chart.axes.plot(x, y, "o-" if len(x) < 15 else "-", ms=3, lw=1.5)[0] for x, y in lines.values()]
        if len(lines) > 1:
            chart.axes.legend(handles, [name.encode(errors="replace").decode() for name in lines])
        if y_label.endswith("/s"):
            chart.axes.set_ylim(bottom=0)
    return chart.uri


def encode_image_uri(pixels: np.ndarray, lossless: bool = False) -> str:
    """Encode the RGB uint8 array `pixels` as a JPEG data URI, or as PNG if `lossless`."""
    image_format = "png" if lossless else "jpeg"
    Image.fromarray(pixels).save(file := io.BytesIO(), image_format, quality=88)
    return _encode_data_uri(f"image/{image_format}", file.getvalue())


def overlay_heatmap(pixels: np.ndarray, heatmap: np.ndarray) -> np.ndarray:
    """Blend the upsampled `heatmap` into `pixels`, colored from blue at its minimum to red at its maximum."""
    values = np.asarray(Image.fromarray(heatmap.astype(np.float32)).resize(pixels.shape[1::-1], Resampling.BICUBIC))
    colors = matplotlib.colormaps["turbo"]((values - values.min()) / max(np.ptp(values), 1e-12), bytes=True)[..., :3]
    return (0.5 * pixels + 0.5 * colors).astype(np.uint8)


def _encode_data_uri(mime_type: str, content: bytes) -> str:
    return f"data:{mime_type};base64,{base64.b64encode(content).decode()}"
