"""Puts measured figures into the docs, between markers, so that the prose around them stays."""

import io
import re

from qnn_passes.support.files import write_atomically

from .sweep import ROOT


def cell(value):
    return str(value).replace("|", "\\|").replace("_", "\\_") if "`" not in str(value) else value


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(map(cell, line)) + " |\n" for line in lines)


def update(page, **blocks):
    file = ROOT / "docs" / page
    text = file.read_text(encoding="utf-8")
    for name, block in blocks.items():
        text, count = re.subn(rf"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)", lambda _, block=block: block, text)
        assert count == 1, f"{page} has no block {name}"
    write_atomically(file, text.encode())
    print(f"Wrote docs/{page}")


def save_chart(figure, name):
    """With nothing in it that changes from run to run."""
    import matplotlib as mpl  # slow to import, and the tests use the tables alone

    with mpl.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        figure.savefig(data := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    write_atomically(ROOT / "docs" / name, data.getvalue())
