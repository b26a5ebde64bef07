"""Calibrates a rewritten program, and exports it with Q and DQ nodes."""

from collections.abc import Iterable
from typing import Any

import torch
from executorch.backends.qualcomm.quantizer.quantizer import QuantDtype
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from .. import progress
from .._passes.functional import functional_program
from .._passes.internals import mkldnn, tree_unflatten
from .._passes.program import copy_program
from ..capture.export import export
from ..capture.state import own_state, written_buffers
from ..errors import QnnPassesError, first_line
from ..host import quietly
from .quantizer import Annotator


def quantize(
    program: ExportedProgram, samples: Iterable[list[Any]], precision: str, soc: str, as_stock: bool
) -> ExportedProgram:
    """There must be at least one of `samples`, each a list of flat inputs."""
    initial = written_buffers(program)
    try:
        with progress.stage(f"Calibrating for {precision}"), quietly(), torch.no_grad(), mkldnn():
            if initial:  # calibration moves the state
                own_state(program := copy_program(program))
            annotator = Annotator(soc_model=QcomChipset[soc], as_stock=as_stock)
            annotator.set_default_quant_config(
                QuantDtype[f"use_{precision}"], is_conv_per_channel=not as_stock, is_linear_per_channel=not as_stock
            )
            module = prepare_pt2e(program.module(check_guards=False), annotator)
            for sample in samples:
                args, kwargs = tree_unflatten(sample, program.call_spec.in_spec)
                module(*args, **kwargs)
                progress.refresh()
            for name, data in written_buffers(program).items():
                data.copy_(initial[name])
            return functional_program(export(convert_pt2e(module), args, kwargs))
    except QnnPassesError:
        raise
    except Exception as error:
        raise QnnPassesError(
            f"Quantizing to {precision} failed ({first_line(error)}). Check the calibration data for NaN, or try fp16."
        ) from error
