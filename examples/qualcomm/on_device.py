"""Lowers ReflectionPad3d in fp16 and 8a8w, and checks it on any target.

python on_device.py                                      # the simulator
python on_device.py --target adb
python on_device.py --target "aihub:Samsung Galaxy S24"
"""

import argparse
import sys

import torch

import qnn_passes


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="simulator")
    target = parser.parse_args(arguments).target
    model, inputs = torch.nn.ReflectionPad3d(2), (torch.randn(1, 3, 6, 8, 9),)
    verdicts = []
    try:
        for precision in ("fp16", "8a8w"):
            soc = "SM8650" if target == "simulator" else target
            lowered = qnn_passes.lower(model, inputs, soc, precision, calibration=[inputs])
            verdicts.append(lowered.verify(target=target))
            print(verdicts[-1])
    except qnn_passes.QnnPassesError as error:
        return f"error: {error}"
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
