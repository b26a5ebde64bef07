"""Who handles an operator: our rules, the stock backend and PyTorch. Everything comes from their live registries."""

import ast
import contextlib
import functools
import inspect
import itertools
import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torchgen
from torch.fx.experimental.proxy_tensor import make_fx

from .._passes.internals import OpOverload, aten_names, aten_op, is_cpp_composite, python_decompositions, schema
from .._passes.ops import NATIVE, aten, overloads
from .._passes.phases import REGISTRY
from .._passes.rules.decompose.decompose import decomposed, has_decomposition
from ..errors import unknown_name
from ..internals import BUILDERS, get_qnn_pass_manager_cls

_PREFIXES = r"^(torch\.ops\.|exir_ops\.edge\.)?(torch\.)?(nn\.functional\.|F\.|Tensor\.)?"


@dataclass(frozen=True)
class Handler:
    """A rule, a builder, a pass or a decomposition that handles an operator, and where its code is."""

    who: str
    what: str
    place: str


@dataclass(frozen=True)
class Explanation:
    """Who handles one overload. `becomes` has the operators of PyTorch's decomposition."""

    op: str
    findings: list[Handler]
    becomes: list[str]

    def __str__(self) -> str:
        lines = [self.op]
        for finding in self.findings:
            lines += [
                f"  {finding.who:<14} {finding.what}",
                *([f"  {'':<14} {finding.place}"] if finding.place else []),
            ]
        return "\n".join(lines + ([f"  {'turns into':<14} {', '.join(self.becomes)}"] if self.becomes else []))


def explain(spelling: str) -> list[Explanation]:
    """Explains each overload that a spelling such as "F.pad" or "nn.MaxPool3d" stands for."""
    ops = _operators(spelling.strip().removesuffix("()").replace("::", "."))
    if not ops:
        known = [f"aten.{name}" for name in aten_names()]
        raise unknown_name("operator", spelling, known, "Spell it like aten.elu, F.pad or nn.MaxPool3d.")
    pieces = {op: _becomes(op) for op in ops}
    return [Explanation(str(op), [*_ours(op), *_stock(op, pieces[op]), *_pytorch(op)], pieces[op]) for op in ops]


def _operators(spelling: str) -> list[OpOverload]:
    name = re.sub(_PREFIXES, "", spelling)
    if isinstance(layer := getattr(torch.nn, name.removeprefix("nn."), None), type):
        return _called_by(layer)
    words = name.removeprefix("aten.").split(".")
    namespace: Any = aten
    if words[0] in ("fft", "linalg", "special") and len(words) > 1:
        words = [f"{words[0]}_{words[1]}", *words[2:]]
    elif len(words) > 1 and not name.startswith("aten.") and words[0] not in aten_names():
        namespace, words = getattr(torch.ops, words[0], None), words[1:]
    packet = getattr(namespace, words[0], None) or getattr(namespace, words[0].lower(), None)
    if not hasattr(packet, "overloads"):
        function = getattr(torch.nn.functional, words[0], None)
        return _called_by(function) if inspect.isfunction(function) else []
    if len(words) > 1:
        return [getattr(packet, words[1])] if words[1] in packet.overloads() else []  # type: ignore[union-attr]
    return sorted(overloads(packet) or packet.op_overloads(), key=str)  # type: ignore[union-attr,arg-type]


def _called_by(code: Any) -> list[OpOverload]:
    """The operators that a layer or a Python function of torch.nn calls, read from its source."""
    parts = [getattr(code, name) for name in ("forward", "_conv_forward") if hasattr(code, name)] or [code]
    calls = re.findall(r"\b(?:F|_VF|torch|_nn|input)\.(\w+)\(", "".join(map(inspect.getsource, parts)))
    others = (name for name in dict.fromkeys(calls) if name != getattr(code, "__name__", ""))
    names = [name for name in others if name in aten_names() or not inspect.isfunction(code)]
    return list(dict.fromkeys(op for name in names for op in _operators(name) if overloads(op.overloadpacket)))


def place_of(code: Any) -> str:
    """Returns the file and line of a function or a class, or "" if it has no source."""
    code = inspect.unwrap(code)
    try:
        return f"{inspect.getsourcefile(code)}:{inspect.getsourcelines(code)[1]}"
    except (OSError, TypeError):
        return ""


def _ours(op: OpOverload) -> Iterator[Handler]:
    rules = [rule for rule in REGISTRY.values() if op in rule.ops]
    for rule in rules:
        yield Handler("our rule", f"{rule.name}: {rule.summary}", place_of(rule.function))
    if op not in NATIVE and has_decomposition(op) and not rules:
        fallback = REGISTRY["pytorch_decomposition"]
        what = f"{fallback.name}: applies PyTorch's decomposition, then the rules for its pieces"
        yield Handler("our rule", what, place_of(fallback.function))
    elif not rules:
        yield Handler("our rule", "none", "")


def _stock(op: OpOverload, pieces: list[str]) -> Iterator[Handler]:
    namespace, name, overload = str(op).split(".")
    builder = BUILDERS.get(str(op)) or BUILDERS.get(f"{namespace}.{name}_copy.{overload}")
    yield Handler("stock builder", builder.__name__ if builder else "none", place_of(builder))
    names = [str(op), *(pieces if len(pieces) == 1 else [])]  # an alias is handled under its other name
    for stock_pass, mentions in _stock_passes().items():
        if lines := [mentions[name] for name in names if name in mentions]:
            yield Handler("stock pass", stock_pass.__name__, f"{inspect.getsourcefile(stock_pass)}:{lines[0]}")


@functools.cache
def _stock_passes() -> dict[type, dict[str, int]]:
    """The passes that rewrite, each with the operators that it names and does not create, and their lines."""
    manager = get_qnn_pass_manager_cls()
    found = {}
    passes = *manager.get_annotation_passes(), *manager.get_export_passes(), *manager.get_capture_program_passes()
    for stock_pass in dict.fromkeys(passes):
        if stock_pass.__name__.startswith(("Decompose", "Convert", "Canonicalize")):
            tree = ast.parse(inspect.getsource(sys.modules[stock_pass.__module__]))
            tests = list(filter(_picks_operators, ast.walk(tree)))
            attributes = (node for test in tests for node in ast.walk(test) if isinstance(node, ast.Attribute))
            names = [(re.search(r"aten\.\w+\.\w+$", ast.unparse(node)), node) for node in attributes]
            found[stock_pass] = {match[0]: node.lineno for match, node in reversed(names) if match}
            for node in tests:  # some pick their operator by a part of its name
                if isinstance(node, ast.Compare) and isinstance(node.left, ast.Constant):
                    found[stock_pass][f"aten.{node.left.value!s}.default"] = node.lineno
    return found


def _picks_operators(node: ast.AST) -> bool:
    if isinstance(node, ast.Assign):
        return isinstance(node.value, ast.List | ast.Tuple) or "self." in ast.unparse(node.targets[0])
    return isinstance(node, ast.Compare | ast.Set | ast.Dict)


def _pytorch(op: OpOverload) -> Iterator[Handler]:
    functions = python_decompositions(op)
    names = (f"decomposition {inspect.unwrap(function).__module__}.{function.__name__}" for function in functions)
    yield from dict.fromkeys(map(Handler, itertools.repeat("PyTorch"), names, map(place_of, functions)))
    if is_cpp_composite(op):
        yield Handler("PyTorch", "a C++ composite (CompositeImplicitAutograd)", _declaration(op))
    elif not functions:
        yield Handler("PyTorch", "no decomposition", _declaration(op))


def _declaration(op: OpOverload) -> str:
    file = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    wanted = f"- func: {op.__name__.removesuffix('.default')}("
    lines = file.read_text(encoding="utf-8").splitlines() if op.namespace == "aten" and file.is_file() else []
    return next((f"{file}:{number}" for number, line in enumerate(lines, 1) if line.startswith(wanted)), "")


def _becomes(op: OpOverload) -> list[str]:
    """Traces PyTorch's decomposition on made-up arguments: the first rank and list length that it accepts."""
    if not has_decomposition(op):
        return []
    required = [argument for argument in schema(op).arguments if not argument.has_default_value()]
    for rank, length in itertools.product((2, 3, 4, 5, 1, 0), (2, 1, 3)):
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            values = {argument.name: _made_up(argument, rank, length) for argument in required}
            keywords = {argument.name: values.pop(argument.name) for argument in required if argument.kwarg_only}
            graph = make_fx(lambda: decomposed(op, *values.values(), **keywords))().graph  # noqa: B023 (called at once)
            if names := dict.fromkeys(str(found) for node in graph.nodes if (found := aten_op(node.target))):
                return list(names)
    return []


def _made_up(argument: Any, rank: int, length: int) -> Any:
    kind = str(argument.type)
    if kind.startswith("Optional"):
        return None
    if "Tensor" in kind:
        is_index, is_mask = "ind" in argument.name, argument.name in ("mask", "condition")
        tensor = torch.ones([4] * rank, dtype=torch.int64 if is_index else torch.bool if is_mask else torch.float32)
        return [tensor, tensor] if kind.startswith("List") else tensor
    number = False if "bool" in kind else 3 if argument.name == "steps" else 1
    return [number] * (argument.N or length) if kind.startswith("List") else number
