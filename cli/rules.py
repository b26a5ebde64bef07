"""`qnn-passes rules`, which needs no QNN."""

from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from qnn_passes._passes.phases import REGISTRY

from .options import show


def rules(given: dict[str, Any]) -> bool:
    """Prints the rules that mention a word. Returns whether there is none."""
    fields, word = ("name", "family", "kind", "ops", "why"), given["word"]
    facts = ((r.name, r.family, str(r.kind), sorted(map(str, r.ops)), r.summary) for r in REGISTRY.values())
    rows = [dict(zip(fields, values, strict=True)) for values in facts]
    rows = [row for row in rows if word.strip().lower().replace("::", ".") in " ".join(map(str, row.values())).lower()]
    table = Table(*(Column(name, no_wrap=True) for name in ("Rule", "Family", "Kind")), "Why", box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(str(row[key])) for key in ("name", "family", "kind", "why")))
    if given["as_json"] or not rows:
        show(given, f"No rule mentions {word!r}. `qnn-passes explain` shows who handles an operator.", rules=rows)
    else:
        Console().print(table)
    return not rows
