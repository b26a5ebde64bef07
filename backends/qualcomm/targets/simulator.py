"""Qualcomm's x86 HTP simulator."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from executorch.runtime import Runtime
from torch import Tensor

from .. import progress, sdk
from .._passes.internals import tree_map_only
from ..errors import QnnPassesError
from ..isolation import isolated
from .pte import Pte
from .target import Outputs, Target


@dataclass
class Simulator(Target):
    """It gives the HTP's numbers. Its run time says nothing about a device, so none is reported."""

    timeout: float = 1800
    verbose: bool = False
    name = "simulator"

    def soc(self) -> None:
        return None

    def run(self, pte: Pte, inputs: Sequence[Any]) -> Outputs:
        sdk.require()
        pte.check_inputs(inputs)
        if missing := pte.missing_kernels:
            raise QnnPassesError(
                f"The program needs CPU kernels that this ExecuTorch runtime lacks: {', '.join(missing)}. "
                "The report says why they are not on the HTP."
            )

        def work() -> list[Any]:
            outputs = Runtime.get().load_program(pte.buffer).load_method("forward").execute(list(inputs))
            return tree_map_only(Tensor, torch.clone, list(outputs))

        with progress.stage("Running on the simulator"):
            return Outputs(isolated(work, "The simulator", self.timeout, self.verbose)[0])
