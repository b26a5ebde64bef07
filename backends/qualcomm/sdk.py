"""Finds Qualcomm's libraries and makes ExecuTorch use them, with no download and no restart."""

import ctypes
import functools
import hashlib
import importlib
import importlib.util
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from .errors import QnnPassesError, first_line

HOST_LIBRARIES = Path("lib", "x86_64-linux-clang")
_scratch = functools.cache(lambda: tempfile.TemporaryDirectory(prefix="qnn_passes-"))


@dataclass(frozen=True)
class Sdk:
    """Qualcomm's libraries: a folder laid out like the SDK, and whether it links to the pip package."""

    root: Path
    from_wheel: bool

    @property
    def libraries(self) -> Path:
        """The folder of the x86-64 libraries."""
        return (self.root / HOST_LIBRARIES).resolve()

    @functools.cached_property
    def version(self) -> str:
        """QNN's version, such as "2.51.0"."""
        from executorch.backends.qualcomm.utils.check_qnn_version import get_sdk_build_id

        build = get_sdk_build_id()
        return found[0] if (found := re.search(r"\d+\.\d+\.\d+", build)) else build


def require() -> Sdk:
    """Returns the SDK in use, or raises an error that says what is missing."""
    if isinstance(found := activate(), str):
        raise QnnPassesError(found)
    return found


@functools.cache
def activate() -> Sdk | str:
    """Loads the SDK into this process. Returns what is missing instead of raising: the passes work without it."""
    wheel = _wheel_libraries()
    if not os.environ.get("QNN_SDK_ROOT"):
        # ExecuTorch downloads an SDK if the variable is unset. An empty value turns that off.
        os.environ["QNN_SDK_ROOT"] = str(_root_for(wheel)) if wheel else ""
    if not os.environ["QNN_SDK_ROOT"]:
        return (
            "Lowering needs Qualcomm's QNN libraries, which exist for Linux x86-64 only. There, install the package "
            "onnxruntime-qnn or set QNN_SDK_ROOT to a QNN SDK. rewrite() and DecomposePad work without them."
        )
    root = Path(os.environ["QNN_SDK_ROOT"]).absolute()
    sdk = Sdk(root, from_wheel=(root / HOST_LIBRARIES).resolve() == wheel)
    if not (sdk.libraries / "libQnnHtp.so").is_file():
        way_out = "Correct it, or unset it to use the pip package."
        return f"QNN_SDK_ROOT is {root}, which has no {HOST_LIBRARIES}/libQnnHtp.so. {way_out}"
    try:
        # The order matters: loading QNN before torch and ExecuTorch crashes the process.
        importlib.import_module("executorch.backends.qualcomm.utils.utils")
        for name in ("libQnnSystem.so", "libQnnHtp.so", "libQnnIr.so"):
            if (sdk.libraries / name).exists():
                ctypes.CDLL(str(sdk.libraries / name))
    except ImportError as error:
        return f"This ExecuTorch has no Qualcomm backend ({first_line(error)}). Its Linux x86-64 wheel has one."
    except OSError as error:
        return f"The QNN libraries do not load ({error}). They need glibc 2.35 or later and the package libatomic1."
    return sdk


def _wheel_libraries() -> Path | None:
    spec = importlib.util.find_spec("onnxruntime_qnn")
    return Path(spec.origin).parent.resolve() if spec and spec.origin else None


def _root_for(libraries: Path) -> Path:
    """A folder laid out like an SDK, as ExecuTorch's version checks expect: one symlink to the wheel."""
    name = "sdk-" + hashlib.sha256(os.fsencode(libraries)).hexdigest()[:12]
    try:
        return _link(platformdirs.user_cache_path("qnn_passes") / name, libraries)
    except OSError:  # a read-only home, as in many containers
        return _link(Path(_scratch().name), libraries)


def _link(root: Path, libraries: Path) -> Path:
    link = root / HOST_LIBRARIES
    link.parent.mkdir(parents=True, exist_ok=True)
    try:
        link.symlink_to(libraries)
    except FileExistsError:
        if link.resolve() != libraries:
            raise
    return root
