"""The report's pictures, as data URIs. Names that users chose are left to the page, as text."""

import base64
import io
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image

from fedunlearn.data.records import Records
from fedunlearn.findings import Attention, Losses
from fedunlearn.store.state import State

BLUE, ORANGE, GREY = "#1f5fa8", "#c2570c", "#8a929c"
PANEL_SIDE = 112


def training_curve(state: State) -> str:
    figure, axes = _canvas(5.6, 2.8)
    rounds, losses = list(state.curve), axes.twinx()
    for on, name, title, style in [
        (axes, "val_accuracy", "accuracy", {"color": BLUE, "marker": "o", "markersize": 3}),
        (axes, "val_balanced_accuracy", "balanced", {"color": BLUE, "linestyle": "--"}),
        (axes, "val_auc", "AUC", {"color": BLUE, "linestyle": ":"}),
        (losses, "train_loss", "training loss", {"color": GREY}),
    ]:
        values = np.array([getattr(metrics, name) for metrics in state.curve.values()], float)
        on.plot(rounds, values, label=title, **cast(dict[str, Any], style))
    losses.set(ylabel="Training loss", ylim=(0, None))
    figure.legend(frameon=False, ncols=4, loc="outside upper center")
    numbers = defaultdict(list)
    for number, request in enumerate(state.requests, start=1):
        numbers[state.filed_after_round[request]].append(str(number))
    for after, filed in numbers.items():
        axes.axvline(after + 0.5, color=ORANGE, linestyle="--", linewidth=1)
        label = f"request {', '.join(filed)} "
        axes.text(after + 0.4, 0.03, label, color=ORANGE, ha="right", va="bottom", rotation=90)
    axes.set(xlabel="Round", ylabel="On validation data", ylim=(0, 1.03))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _svg(figure)


def loss_histograms(losses: Losses) -> list[tuple[str, str]]:
    stages = {
        "Before": (losses.forget_before, losses.unseen_before),
        "After": (losses.forget_after, losses.unseen_after),
    }
    edges, top = 10 ** np.array(losses.edges), np.max(list(stages.values()))
    pictures = []
    for stage, (forget, unseen) in stages.items():
        figure, axes = _canvas(3.6, 2.4)
        axes.stairs(unseen, edges, fill=True, color=GREY, alpha=0.45, label="unseen")
        axes.stairs(forget, edges, color=ORANGE, linewidth=2, label="to forget")
        axes.set(xscale="log", xlabel="Loss", ylabel="Records", title=stage, ylim=(0, 1.3 * top))
        axes.legend(frameon=False, ncols=2, loc="upper center")
        pictures.append((stage, _svg(figure)))
    return pictures


def attention_panels(shown: Records, attention: Mapping[str, Attention]) -> dict[str, list[Any]]:
    """Return, for the plain images and then for each model, pairs of a picture and a class."""
    plain = [
        Image.fromarray(image.repeat(3 // image.shape[-1], axis=-1)).resize(
            (PANEL_SIDE, PANEL_SIDE), Image.Resampling.NEAREST
        )
        for image in shown.images
    ]
    rows = {"image": list(zip(map(_png, plain), shown.labels.tolist(), strict=True))}
    for model, found in attention.items():
        overlays = (_png(_overlay(*pair)) for pair in zip(plain, found.maps, strict=True))
        rows[model] = list(zip(overlays, found.predictions, strict=True))
    return rows


def _overlay(image: Image.Image, heat: list[list[int]]) -> Image.Image:
    smooth = Image.fromarray(np.array(heat, np.float32) / 100).resize(
        image.size, Image.Resampling.BILINEAR
    )
    colours = colormaps["inferno"](np.asarray(smooth), bytes=True)[..., :3]
    return Image.blend(image, Image.fromarray(colours), 0.6)


def _canvas(width: float, height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure, axes


def _svg(figure: Figure) -> str:
    figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return _uri("image/svg+xml", file)


def _png(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "PNG")
    return _uri("image/png", file)


def _uri(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
