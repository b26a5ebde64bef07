"""The runner and the libraries that a phone needs, found in the user's build folder and QNN SDK."""

import os
from pathlib import Path

from ..core.chips import htp_arch
from ..errors import DeviceError
from .pte import Pte, qnn_version_in

RUNNER = "qnn_executor_runner"
BUILD_VARIABLE = "EXECUTORCH_ANDROID_BUILD"
_FROM_BUILD = (f"examples/qualcomm/executor_runner/{RUNNER}", "backends/qualcomm/libqnn_executorch_backend.so")
_HOW_TO_BUILD = (
    "Build ExecuTorch 1.6 with backends/qualcomm/scripts/build.sh, and name its build-android folder with "
    f"{BUILD_VARIABLE}, Adb(build_folder=) or --build-folder."
)
_HOW_TO_GET_SDK = (
    "The pip package has no Android libraries: get the Qualcomm AI Runtime SDK from Qualcomm's Software Center, and "
    "name it with QNN_SDK_ROOT, Adb(sdk_root=) or --device-sdk."
)


def find(pte: Pte, soc: str, build_folder: str | Path | None, sdk_root: str | Path | None) -> list[Path]:
    """Returns the files to push. It names every missing file at once, and refuses libraries older than the compiler."""
    build = Path(build_folder or os.environ.get(BUILD_VARIABLE) or "build-android").expanduser().absolute()
    sdk = Path(sdk_root or os.environ.get("QNN_SDK_ROOT", "")).expanduser().absolute()
    built, libraries = [build / name for name in _FROM_BUILD], []
    if pte.socs:
        arch = htp_arch(soc)
        names = ("libQnnHtp.so", f"libQnnHtpV{arch}Stub.so", "libQnnHtpPrepare.so", "libQnnSystem.so")
        libraries = [sdk / "lib/aarch64-android" / name for name in names]
        libraries.append(sdk / f"lib/hexagon-v{arch}/unsigned/libQnnHtpV{arch}Skel.so")
    problems = [
        "".join(f"\n  {file}" for file in missing) + f"\n{advice}"
        for files, advice in ((built, _HOW_TO_BUILD), (libraries, _HOW_TO_GET_SDK))
        if (missing := [file for file in files if not file.is_file()])
    ]
    if problems:
        raise DeviceError("Files for the device are missing:" + "".join(problems))
    have, need = qnn_version_in(libraries[0].read_bytes()) if libraries else None, pte.qnn_version
    if have and need and have < need:
        raise DeviceError(
            f"The SDK in {sdk} is QNN {have[0]}.{have[1]}, older than the compiler's {need[0]}.{need[1]}. "
            "Use that version or a later one."
        )
    return built + libraries
