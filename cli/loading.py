"""Models and tensors from the files that the user names."""

import contextlib
import io
import re
import runpy
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram

from qnn_passes import QnnPassesError
from qnn_passes._passes.engine.rule import Rule
from qnn_passes._passes.internals import tree_leaves
from qnn_passes.capture.inputs import input_values, keyword_names, own_copy, parameters_of
from qnn_passes.errors import first_line, unknown_name
from qnn_passes.runtime.pte import Pte
from qnn_passes.support.files import write_atomically
from qnn_passes.support.folders import sample_files
from qnn_passes.support.host import quietly

from .paths import TENSORS

_FLOATS, _INTEGERS = (torch.float32, torch.float16, torch.bfloat16, torch.float64), (torch.int64, torch.int32)
_MODEL_FORMS = "Give a .pt2 from torch.export.save, or file.py:function that returns a module and its inputs."
_SAMPLE_FORMS = (
    "Write tensors with numpy.save or numpy.savez. Images, text and recordings need a model that is given by its name "
    "or folder, whose processor prepares them."
)


def existing(name: str | Path) -> Path:
    """Returns the path of a file, or raises if there is none."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise QnnPassesError(f"{name} is a folder, not a file." if path.is_dir() else f"There is no file {name}.")
    return path


def tensor_files(folder: Path) -> list[Path]:
    """Returns the .npy and .npz files directly in a folder."""
    return [file for file in sample_files(folder) if file.parent == folder and file.suffix.lower() in TENSORS]


def is_pretrained(name: str) -> bool:
    """Whether it is a folder, or can be a name on Hugging Face. The name of a missing file is neither."""
    if (path := Path(name).expanduser()).exists():
        return path.is_dir()
    is_file = path.suffix.lower() in (".pt2", ".pt", ".pth", ".pte", ".py", ".onnx", ".safetensors", ".bin")
    return not is_file and bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name.strip()))


def load_model(name: str) -> tuple[Any, Any]:
    """Loads a .pt2 or file.py:function, and returns the model and its example inputs. Both forms run code from the
    file.
    """
    file, _, function = name.rpartition(":")
    if file.lower().endswith(".py"):
        return _from_function(file, function)
    path = existing(name)
    if path.suffix.lower() == ".py":
        raise QnnPassesError(f"Name the function that returns the module and its inputs, as in {name}:make_model.")
    try:
        with zipfile.ZipFile(path) as archive:
            members = [Path(member).name for member in archive.namelist()]
    except zipfile.BadZipFile:
        raise QnnPassesError(f"{name} is truncated or is no .pt2 file. {_MODEL_FORMS}") from None
    if "data.pkl" in members:
        raise QnnPassesError(f"{name} is from torch.save or TorchScript, and holds no exported graph. {_MODEL_FORMS}")
    try:
        with quietly(), path.open("rb") as data:
            return torch.export.load(data), None
    except Exception:
        problem = f"torch {torch.__version__} cannot load {name}: it is damaged, foreign or from another version"
        raise QnnPassesError(f"{problem}. {_MODEL_FORMS}") from None


def _run_file(name: str) -> dict[str, Any]:
    path = existing(name).absolute()
    sys.path.insert(0, str(path.parent))  # as `python file.py` would
    with _user_code(name):
        return runpy.run_path(str(path))


@contextlib.contextmanager
def _user_code(name: str) -> Any:
    """Turns the user's exceptions into ours, and keeps what that code prints out of a JSON result."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except SystemExit as error:
        way_out = "Put that under `if __name__ == '__main__':`."
        raise QnnPassesError(f"{name} called sys.exit({error.code}). {way_out}") from None
    except Exception as error:
        raise QnnPassesError(f"{name} raised {first_line(error).rstrip('.')}.") from error


def _function(file: str, name: str) -> Any:
    functions = {key: value for key, value in _run_file(file).items() if callable(value) and not key.startswith("__")}
    if name not in functions:
        raise unknown_name("function", name, functions, f"{file} does not define it.")
    return functions[name]


def load_metric(typed: str) -> Any:
    """Returns a metric's name, or the function for file.py:function."""
    file, _, name = typed.strip().rpartition(":")
    return _function(file, name) if file else name


def _from_function(file: str, name: str) -> tuple[Any, Any]:
    function = _function(file, name)
    with _user_code(f"{file}:{name}"):
        result = function()
    if isinstance(result, ExportedProgram):
        return result, None
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not is_pair or not isinstance(result[0], torch.nn.Module | ExportedProgram | Mapping):
        raise QnnPassesError(f"{file}:{name} must return a module and its inputs, as in `return model, (x,)`.")
    return result[0], result[1]


def load_rules(files: Sequence[str]) -> list[Rule]:
    """Runs the files, and returns the rules that they define."""
    rules = []
    for file in files:
        if not (found := [value for value in _run_file(file).values() if isinstance(value, Rule)]):
            raise QnnPassesError(f"{file} defines no rule. Decorate a function with @qnn_passes.rule(...).")
        rules += found
    return rules


@dataclass(frozen=True)
class TensorReader:
    """Reads .npy and .npz files as inputs. `names` and `dtypes` are those that the program takes."""

    names: Sequence[str]
    dtypes: Sequence[torch.dtype]

    @classmethod
    def for_model(cls, model: Any, inputs: Any) -> "TensorReader":
        """Returns a reader for a module, an ExportedProgram or a mapping of them."""
        if isinstance(model, Mapping):
            examples = inputs if isinstance(inputs, Mapping) else {}
            parts = [cls.for_model(method, examples.get(name)) for name, method in model.items()]
            return cls(*([item for part in parts for item in getattr(part, key)] for key in ("names", "dtypes")))
        if isinstance(model, ExportedProgram):
            names, values = list(parameters_of(model)), list(input_values(model).values())
        else:
            names = [*keyword_names(model)] if callable(model) else []
            names += inputs if isinstance(inputs, Mapping) else ()
            values = tree_leaves(own_copy(inputs))
        return cls(names, [value.dtype for value in values if isinstance(value, Tensor)])

    @classmethod
    def for_file(cls, pte: Pte, method: str | None) -> "TensorReader":
        """Returns a reader for one method of a .pte, or for all."""
        parts = list(map(pte.of, [method] if method else pte.methods))
        names = [name for part in parts for name in part.input_names]
        return cls(names, [slot.dtype for part in parts for slot in part.inputs if slot])

    def inputs(self, files: Sequence[Path]) -> list[Tensor] | dict[str, Tensor]:
        """Reads one call. Each .npy is one tensor. A .npz has keywords if it uses any of `names`, and else is
        in order.
        """
        found, names = [pair for file in files for pair in self._read(file)], list(dict.fromkeys(self.names))
        keys = [key for key, _ in found]
        # Names that agree with their positions, beside some that are unknown, are in order either way.
        in_order = all(key not in names or names.index(key) == index for index, key in enumerate(keys))
        if in_order and not set(keys) <= set(names):
            return [tensor for _, tensor in found]
        if unknown := [key for key in keys if key not in names]:
            raise unknown_name("input", unknown[0], names, f"The model takes: {', '.join(names)}.")
        return dict(found)

    def samples(self, paths: Sequence[Path]) -> Iterator[Any]:
        """Reads each file as one sample, lazily. A folder stands for the .npy and .npz files in it."""
        files = []
        for path in map(Path.expanduser, paths):
            if not (found := tensor_files(path) if path.is_dir() else [existing(path)]):
                raise QnnPassesError(f"The folder {path} has no .npy or .npz file. {_SAMPLE_FORMS}")
            files += found
        return (self.inputs([file]) for file in files)

    def _read(self, file: Path) -> list[tuple[str, Tensor]]:
        path = existing(file)
        try:
            loaded = np.load(path)
            arrays = [("", loaded)] if isinstance(loaded, np.ndarray) else list(loaded.items())
            native = ((key, array.astype(array.dtype.newbyteorder("="), order="C")) for key, array in arrays)
            return [(key, self._as_wanted(torch.from_numpy(array))) for key, array in native]
        except Exception:
            raise QnnPassesError(f"{file} is not a whole .npy or .npz file of numbers. {_SAMPLE_FORMS}") from None

    def _as_wanted(self, tensor: Tensor) -> Tensor:
        """Casts to the program's dtype, as NumPy makes float64 by default. Integers must keep their values."""
        kind = _FLOATS if tensor.dtype in _FLOATS else _INTEGERS if tensor.dtype in _INTEGERS else ()
        wanted = next((dtype for dtype in (tensor.dtype, *kind) if dtype in self.dtypes), tensor.dtype)
        return tensor.to(wanted) if kind is _FLOATS or tensor.to(wanted).to(tensor.dtype).equal(tensor) else tensor


def save_tensors(path: Path, values: Sequence[Any]) -> None:
    """Writes outputs to a .npz, or a single one to a .npy."""
    arrays, data = [np.asarray(value) for value in values], io.BytesIO()
    if path.suffix.lower() != ".npy":
        np.savez(data, **{f"output_{index}": array for index, array in enumerate(arrays)})  # type: ignore[arg-type]
    elif len(arrays) == 1:
        np.save(data, arrays[0])
    else:
        raise QnnPassesError(f"The model has {len(arrays)} outputs, and a .npy holds one. Name a .npz file.")
    write_atomically(path, data.getvalue())
