"""The arithmetic of a cfg's layers, counted as in the BFLOPs that Darknet prints."""

from __future__ import annotations

from anchorkit.configs.trainers.darknet.graph import (
    CONVOLUTIONS,
    Output,
    is_unknown,
    layer_sources,
)
from anchorkit.configs.trainers.darknet.sections import Section

_UNCOUNTED = {"crnn", "conv_lstm", "local", "connected", "conn", "deconvolutional", "deconv"}


def flops_per_cell(
    net: Section, layers: list[Section], outputs: list[Output], filters: dict[Section, int]
) -> list[float | None]:
    """For each layer, None if it is not known. `filters` replace those of some convolutions."""
    channels = {-1: net.whole("channels", 3)}
    costs: list[float | None] = []
    for index, layer in enumerate(layers):
        sources = layer_sources(layer, index)
        inputs = [channels[source] for source in sources] or [0]
        kind, c1, size = layer.kind, inputs[0], layer.whole("size", 1)
        c2, cost = c1, 0.0
        if kind in CONVOLUTIONS:
            c2 = filters.get(layer) or layer.whole("filters", 1)
            cost = 2 * c1 * c2 * size**2 / layer.whole("groups", 1)
        elif kind in ("maxpool", "max"):
            c2 = layer.whole("out_channels", 1) if layer.is_on("maxpool_depth") else c1
            cost = c2 * size**2
        elif kind == "route":
            c2 = sum(inputs) // layer.whole("groups", 1)
        elif kind in ("reorg", "reorg3d"):
            before = outputs[index - 1].stride if index else 1
            c2 = round(c1 * (outputs[index].stride / (before or 1)) ** 2)
        channels[index] = c2
        costs.append(None if kind in _UNCOUNTED or is_unknown(layer) else cost)
    return costs
