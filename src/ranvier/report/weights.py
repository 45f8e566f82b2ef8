"""Each tensor's range, beside what an export can hold."""

import numpy as np

from ranvier.export.architecture import without_factorisers
from ranvier.export.limits import Limit, quantisation_limits
from ranvier.models.model import Model
from ranvier.preprocessing.shapes import make_plan
from ranvier.report.markup import Html, join_html, number, table, tag

_BINS = 80


def weight_ranges(model: Model) -> Html:
    format_name, limits = quantisation_limits(model.recipe)
    tensors = without_factorisers(model.recipe, model.weights) if format_name else model.weights
    header = ["Tensor", "Shape", "Lowest", "Highest", "Distribution"]
    header += ["Stored as", "Limit", "Used"] if format_name else []
    rows = []
    for parameter in make_plan(model.recipe, training=False, first_member=True).parameters:
        name = parameter.transpose_of or parameter.name
        tensor, limit = tensors[name], limits.get(name)
        low, high = float(tensor.min()), float(tensor.max())
        row = [name, " × ".join(map(number, tensor.shape)), number(low), number(high)]
        row.append(_histogram(tensor, max(-low, high), limit))
        rows.append(row + (_against(limit, tensor) if format_name else []))
    note = "These are the tensors of the ensemble's first member. " * (model.recipe.members > 1)
    note += "Each histogram has zero in its middle, and logarithmic counts. " + (
        f"The limits are those of --format {format_name}; red lines mark them when the weights come close."
        if format_name
        else "No quantised format supports this network, so there are no limits."
    )
    return join_html(table(header, rows), tag("p", note, class_="note"))


def _against(limit: Limit | None, tensor: np.ndarray) -> list[str]:
    if limit is None:
        return ["float32", "–", "–"]
    sizes = np.abs(tensor[limit.rows])
    used = f"{sizes.max() / limit.size:.1%}"
    if beyond := int(np.count_nonzero(sizes > limit.size)):
        used = tag("strong", f"{used}, {beyond:,} over the limit", class_="warning")
    part = f" in {len(sizes):,} rows" if len(sizes) < len(tensor) else ""
    return [f"{limit.type} × {limit.scale:g}{part}", f"±{number(limit.size)}", used]


def _histogram(tensor: np.ndarray, size: float, limit: Limit | None) -> Html:
    marks = [-limit.size, limit.size] if limit and limit.size <= 4 * size else []
    reach = 1.05 * max([size, *marks]) or 1
    heights = np.log1p(np.histogram(tensor, np.linspace(-reach, reach, _BINS + 1))[0])
    bars = "".join(f"V{1 - height:.2f}h1" for height in heights / heights.max())
    lines = "".join(f"M{(1 + mark / reach) * _BINS / 2:.2f} 0V1" for mark in marks)
    return tag(
        "svg",
        tag("path", d=f"M0 1{bars}V1Z", class_="bars"),
        tag("path", d=f"M{_BINS / 2} 0V1", class_="zero"),
        tag("path", d=lines, class_="limits"),
        viewBox=f"0 0 {_BINS} 1",
        preserveAspectRatio="none",
    )
