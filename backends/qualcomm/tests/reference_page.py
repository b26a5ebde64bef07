"""Makes docs/reference.md from the signatures and docstrings of the public names."""

import dataclasses
import inspect
import re
import textwrap

import docstring_parser

import qnn_passes
import qnn_passes.transformers as hub
from qnn_passes.cost.estimate import Estimate
from qnn_passes.cost.latency import Prediction
from qnn_passes.report.report import Report
from qnn_passes.runtime.session import Session
from qnn_passes.transformers.generator import Generator
from qnn_passes.verification.compare import Comparison
from qnn_passes.verification.verdict import Verification

HEAD = """# Reference

These are the public names. Everything else in the package may change. `help()` shows the same text,
and `make reference` writes this page from it. The command has [a page of its own](commands.md).
"""
# Each name, with the members that are public too.
SECTIONS = {
    "Lowering": {
        qnn_passes.lower: "",
        qnn_passes.check: "",
        qnn_passes.verify: "",
        qnn_passes.up_to: "",
        qnn_passes.Lowered: "save save_onnx save_html save_reproducer __call__ run session verify estimate",
        qnn_passes.QnnPassesError: "",
    },
    "Running": {qnn_passes.load: "", Session: "run reset session close", qnn_passes.Adb: "", qnn_passes.AiHub: ""},
    "Results": {
        Report: "precisions htp_share fully_delegated",
        Verification: "ok",
        Comparison: "",
        Estimate: "",
        Prediction: "",
    },
    "ExecuTorch's own flow": {
        qnn_passes.Partitioner: "edge_passes",
        qnn_passes.Quantizer: "",
        qnn_passes.rewrite: "",
        qnn_passes.DecomposePad: "",
        qnn_passes.capture_logs: "",
        qnn_passes.rule: "",
        qnn_passes.Decline: "",
    },
    "`qnn_passes.transformers`": {
        hub.lower_pretrained: "",
        hub.lower_for_generation: "",
        Generator: "generate save buffer report",
        hub.QnnConfig: "",
        hub.QnnExporter: "",
    },
}
_NOT_MADE_BY_USERS = qnn_passes.Lowered, Session, Generator, qnn_passes.Decline, hub.QnnExporter
_STARS = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def page():
    parts = [HEAD]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}\n")
        for thing, members in names.items():
            parts.append(_entry("###", thing.__name__, thing))
            parts += [_entry("####", f"{thing.__name__}.{name}", getattr(thing, name)) for name in members.split()]
    return "\n".join(parts)


def _entry(level, name, thing):
    """It fails on an argument that the docstring does not describe."""
    doc = docstring_parser.parse(inspect.getdoc(thing), docstring_parser.DocstringStyle.GOOGLE)
    texts = {parameter.arg_name: parameter.description for parameter in doc.params}
    lines = [f"{level} `{name}`", *map(_paragraph, filter(None, doc.description.strip().split("\n\n")))]
    if isinstance(thing, property) or thing in _NOT_MADE_BY_USERS:
        items = [f"- `{field}`: {text}" for field, text in texts.items()]
    else:
        inherited = [field.name for field in dataclasses.fields(Prediction)] * (thing in (Report, Estimate))
        skipped = {"self", *inherited, *(["args", "kwargs"] if name == "Lowered.__call__" else [])}
        parameters = [p for p in inspect.signature(thing).parameters.values() if p.name not in skipped]
        assert {p.name for p in parameters} <= set(texts), f"{name} has an argument with no docstring"
        items = [f"- {_declaration(p)}: {texts[p.name]}" for p in parameters]
    return "\n\n".join([*lines, *["\n".join(_wrapped(item, "  ") for item in items)] * bool(items)]) + "\n"


def _paragraph(text):
    return f"```text\n{text}\n```" if text.startswith("Before:") else _wrapped(text)


def _wrapped(text, indent=""):
    return textwrap.fill(" ".join(text.split()), 130, subsequent_indent=indent, break_on_hyphens=False)


def _declaration(parameter):
    kind = re.sub(r"\b(\w+\.)+|'", "", inspect.formatannotation(parameter.annotation))
    kind = re.sub(r"Annotated\[float, .*?\)\]", "float", kind)
    kind = re.sub(r"^Optional\[(.*)\]$", r"\1 | None", kind)
    default = "empty" if repr(parameter.default) == "<factory>" else f"`{parameter.default!r}`"
    facts = [f"`{kind}`", *[f"default {default}"] * (parameter.default is not parameter.empty)]
    return f"`{_STARS.get(parameter.kind, '')}{parameter.name}` ({', '.join(facts)})"
