"""The HTP as a backend of `transformers.exporters`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers.exporters import ExportConfigMixin, ExportMetadata, HfExporter, ModelRunner, register_backend
from transformers.exporters.metadata import build_export_metadata, record_output_structure

from .._passes.internals import tree_leaves, tree_unflatten
from ..api import lower
from ..capture.inputs import output_values
from ..capture.method import FORWARD
from ..capture.program import capture
from ..errors import QnnPassesError
from ..lowered import Lowered
from ..runtime.pte import Pte
from ..runtime.session import Session, read_pte
from ..support.files import write_atomically

FORMAT = "qnn"


@dataclass
class QnnConfig(ExportConfigMixin):
    """What `QnnExporter` passes to `qnn_passes.lower`.

    Args:
        export_format: Always "qnn".
        soc: The chip, or a list of chips.
        precision: A precision, "auto", or a mapping from module paths to precisions.
        calibration: Real inputs, which quantizing needs.
        repair: Whether a wrong build is repaired.
        options: Any other arguments of `lower`.
    """

    export_format: str = FORMAT
    soc: Any = "SM8650"
    precision: str | Mapping[str, str] = "fp16"
    calibration: Iterable[Any] | None = None
    repair: bool = True
    options: dict[str, Any] = field(default_factory=dict)

    def to_json_string(self) -> str:
        """Returns the settings without the user's samples, as they are saved beside the program."""
        plain = {name: value for name, value in self.options.items() if name not in ("shapes", "samples")}
        return ExportConfigMixin.to_json_string(QnnConfig(FORMAT, self.soc, self.precision, None, self.repair, plain))


class QnnExporter(HfExporter):
    """The exporter for the format "qnn". The `program` of its result is a `Lowered`."""

    export_format, config_class, program_suffix = FORMAT, QnnConfig, ".pte"
    required_packages = ["torch", "executorch"]

    def export_program(self, model: Any, sample_inputs: Any, config: Any) -> tuple[Lowered, ExportMetadata]:
        """Lowers the model, and describes its inputs and outputs for transformers."""
        inputs = dict(sample_inputs)
        options = {"calibration": config.calibration, "repair": config.repair, **config.options}
        lowered = lower(model, inputs, config.soc, config.precision, **options)
        captured = capture(model, inputs).methods[FORWARD]
        metadata = build_export_metadata(model, inputs, captured.exported, self.required_packages)
        values = output_values(captured.exported)[captured.written_inputs :]
        record_output_structure(metadata, tree_unflatten(values, captured.structure))
        return lowered, metadata

    def export_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        """Raises, and names `lower_for_generation`, which stores the weights once."""
        raise QnnPassesError(
            "transformers would put prefill and decode in two files, each with all the weights. Use "
            "qnn_passes.transformers.lower_for_generation(model, max_length=...), which makes one."
        )

    @classmethod
    def save_program(cls, program: Lowered | Pte, path: str | Path) -> None:
        """Writes the .pte."""
        write_atomically(path, program.buffer)

    @classmethod
    def load_program(cls, path: str | Path) -> Pte:
        """Reads a .pte."""
        return read_pte(path)


class _SimulatorRunner(ModelRunner):
    """Runs an exported program on the simulator."""

    def __init__(self, program: Lowered | Pte, metadata: ExportMetadata) -> None:
        super().__init__(metadata)
        self._session = Session.of(program) if isinstance(program, Pte) else program.session()

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @classmethod
    def from_program(cls, program: Any, metadata: ExportMetadata, device: Any = None) -> "_SimulatorRunner":
        return cls(program, metadata)

    def __call__(self, share_inputs: bool = True, share_outputs: bool = False, **kwargs: Any) -> Any:
        given = self.metadata.in_constants | kwargs
        if missing := [name for name in self.metadata.kwargs if name not in given]:
            raise QnnPassesError(f"The inputs lack {', '.join(missing)}.")
        outputs = self._session.run(*tree_leaves([given[name] for name in self.metadata.kwargs]))
        return self.unflatten([output for output in outputs if isinstance(output, torch.Tensor)])


register_backend(QnnExporter, _SimulatorRunner)
