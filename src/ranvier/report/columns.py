"""A table's columns: what each was used for, and how much it matters."""

from ranvier.models.model import Model
from ranvier.report.markup import Html, join_html, number, table, tag

_MOST_ROWS = 30
_HEADER = ("Column", "Role", "Importance", "")
_NOTE = (
    "Importance is how much the loss on held-out rows rose when the column was shuffled. Columns that carry "
    "the same information share their importance, and a value near zero is noise."
)


def describe_columns(model: Model) -> Html:
    if not (roles := model.roles):
        return Html()
    rises = model.importance() if model.fitted.held_out.importance else {}
    targets = [name for name, role in roles.items() if role == "target"]
    longest = max([*rises.values(), 0]) or 1

    def list_cells(name: str) -> list[object]:
        bar = tag("span", class_="bar", style=f"width: {12 * max(rises.get(name, 0), 0) / longest:.2f}rem")
        return [name, roles[name], number(rises.get(name)), bar]

    rows = list(map(list_cells, dict.fromkeys([*targets, *rises, *roles])))
    parts = [tag("h3", "Columns"), table(_HEADER, rows[:_MOST_ROWS])]
    if rest := rows[_MOST_ROWS:]:
        parts.append(tag("details", tag("summary", f"{len(rest):,} more"), table(_HEADER, rest)))
    return join_html(*parts, tag("p", _NOTE, class_="note") if rises else "")
