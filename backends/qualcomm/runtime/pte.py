"""What a target needs to know about a .pte, read from its bytes alone."""

import copy
import functools
import io
import json
import math
import re
import struct
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from executorch.backends.qualcomm.partition.utils import generate_qnn_executorch_option
from executorch.backends.qualcomm.serialization.qc_schema import QnnExecuTorchHtpPrecision
from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option, option_to_flatbuffer
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type
from executorch.runtime import Runtime
from torch import Tensor

from .._passes.internals import tree_leaves
from .._passes.precision import ANY_QUANTIZED, FLOAT
from ..capture.calls import MethodCall, checked_method, pick_call
from ..capture.inputs import describe, own_copy
from ..capture.method import FORWARD
from ..core.formats import LEAST_FLAG, METHOD, TO_NCHW, FileFormats, Formats
from ..core.language import CHUNK, STEP, TAKES_PROMPTS
from ..errors import DeviceError, QnnPassesError, unknown_name
from ..internals import deserialize_pte_binary

_BUILD_ID = re.compile(rb"v(\d+)\.(\d+)\.\d+\.\d{6}")
# Before each context: a magic number, a signature and the size.
_HEADER, _HEADER_BYTES, _MAGIC = struct.Struct("<4sqQ"), 256, bytes.fromhex("cdab7856")
_options = functools.cache(flatbuffer_to_option)  # it starts a program


@dataclass(frozen=True)
class Slot:
    """The type of an input or output tensor. If it `is_dynamic`, `shape` is the upper bound."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_dynamic: bool = False

    def takes(self, value: object) -> bool:
        """Whether the value fits this slot."""
        if not isinstance(value, Tensor) or (value.dtype, value.dim()) != (self.dtype, len(self.shape)):
            return False
        pairs = zip(value.shape, self.shape, strict=True)
        return all(0 < size <= most if self.is_dynamic else size == most for size, most in pairs)

    @property
    def size(self) -> int:
        """The tensor's size in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    def from_bytes(self, data: bytes) -> Tensor:
        """Returns the tensor that has these raw bytes."""
        flat = torch.frombuffer(bytearray(data), dtype=self.dtype) if data else torch.zeros(0, dtype=self.dtype)
        return flat.reshape(self.shape)

    def __repr__(self) -> str:
        return describe(torch.empty(self.shape, dtype=self.dtype, device="meta")) + " or smaller" * self.is_dynamic


class Pte:
    """A parsed .pte with one method selected: `forward`, or else the first. A slot is None for a value that is no
    tensor.
    """

    def __init__(self, buffer: bytes, name: str = "The program") -> None:
        self.buffer = buffer
        try:
            program = deserialize_pte_binary(buffer).program if buffer[4:6] == b"ET" else None
        except Exception:
            program = None
        if not program or not program.execution_plan:
            raise QnnPassesError(f"{name} is not a whole .pte file. Make one with `qnn-passes lower`.")
        self._program, self._plans = program, {plan.name: plan for plan in program.execution_plan}
        self.methods = [name for name, plan in self._plans.items() if not _returns_constants(plan)]
        self.takes_prompts = TAKES_PROMPTS in self._plans and CHUNK not in self._plans
        stored = self._plans.get(METHOD)
        self.file_formats = FileFormats.from_json(stored.values[0].val.string_val) if stored else FileFormats()
        self._select(FORWARD if FORWARD in self.methods else self.methods[0])

    def of(self, method: object) -> "Pte":
        """Returns the same file with another method selected."""
        method = STEP if method == CHUNK and self.takes_prompts else method
        (other := copy.copy(self))._select(checked_method(self.methods, method))
        return other

    def _select(self, method: str) -> None:
        self.method, self.index = method, [*self._plans].index(method)
        self.formats = self.file_formats.methods.get(method, Formats())
        self.plan = plan = self._plans[method]
        self.inputs, self.outputs = ([self.slot(index) for index in side] for side in (plan.inputs, plan.outputs))
        self.cpu_kernels = [f"{op.name}.{op.overload}".rstrip(".") for op in plan.operators]
        ours = [delegate for delegate in plan.delegates if delegate.id == "QnnBackend"]
        self.contexts = [self._program.backend_delegate_data[delegate.processed.index].data for delegate in ours]
        options = _options(bytes(generate_qnn_executorch_option(ours[0].compile_specs))) if ours else None
        chips: Any = options.target_options.targets if options and options.target_options else [options] * bool(options)
        self.socs: list[str] = [chip.soc_info.soc_model.name for chip in chips]
        self.shared_buffer = bool(options and options.shared_buffer)
        is_pooled = options and options.target_options and options.target_options.fcb_reference_weight_sharing
        htp = options and options.backend_options.htp_options
        self.shares_weights = bool(is_pooled or (htp and htp.use_weight_sharing))
        self.shares_spill = bool(htp and htp.use_multi_contexts)
        is_quantized = htp and htp.precision == QnnExecuTorchHtpPrecision.kHtpQuantized
        self.precision = self.file_formats.precision or (ANY_QUANTIZED if is_quantized else FLOAT)

    def context_for(self, context: bytes, soc: str) -> bytes:
        """Returns the context binary for one chip. In a file for several chips, a context is a zip of them."""
        size = _HEADER.unpack_from(context)[2] if context.startswith(_MAGIC) else 0
        if not size:
            raise DeviceError("The program holds no context binary. Lower it without online_prepare.")
        binary = context[_HEADER_BYTES : _HEADER_BYTES + size]
        if len(self.socs) == 1:
            return binary
        with zipfile.ZipFile(io.BytesIO(binary)) as archive:
            part: Any = next(entry for entry in archive.infolist() if f".cache.{soc.lower()}." in entry.filename)
            part.CRC = None  # QNN writes none
            return archive.read(part)

    def buffer_for(self, soc: str | None = None) -> bytes:
        """Returns the file with only one chip's part in each context. A device picks its own, and the
        simulator cannot.
        """
        if len(socs := self.socs) < 2:
            return self.buffer
        data, soc = bytearray(self.buffer), soc or socs[0]
        for context in (blob.data for blob in self._program.backend_delegate_data if blob.data.startswith(_MAGIC)):
            start, part = data.find(context), self.context_for(context, soc)
            _HEADER.pack_into(data, start, *_HEADER.unpack_from(context)[:2], len(part))
            data[start + _HEADER_BYTES : start + _HEADER_BYTES + len(part)] = part
        delegates = (delegate for plan in self._plans.values() for delegate in plan.delegates)
        for spec in {bytes(spec.value) for delegate in delegates for spec in delegate.compile_specs}:
            info = _options(spec).target_options.targets[socs.index(soc)].soc_info
            plain = bytes(option_to_flatbuffer(replace(_options(spec), soc_info=info, target_options=None)))
            data = data.replace(spec, plain.ljust(len(spec), b"\0"))
        return bytes(data)

    @property
    def buffer_for_one_method(self) -> bytes:
        """The file without the check that its methods share their state, for a runner that loads only one."""
        return self.buffer.replace(struct.pack("<q", LEAST_FLAG), struct.pack("<q", 1))

    def call(self, method: object, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> MethodCall:
        """Returns the method that a call is for, and its flat inputs. With no `method`, the inputs pick it."""
        given, slots = own_copy([*inputs, dict(keywords)]), {name: self.of(name).inputs for name in self.methods}
        return pick_call(slots, method, lambda name: self.of(name)._flat(given), given)

    def _flat(self, given: list[Any]) -> list[Any]:
        *positional, named = given
        if len(positional) == 1 and isinstance(positional[0], Mapping) and self.input_names:
            positional, named = [], {**positional[0], **named}
        names = self.input_names[len(positional) :]
        way_out = f"It takes {', '.join(names)}." if names else "This .pte stores no names: give inputs by position."
        if strangers := [name for name in named if name not in names]:
            raise unknown_name("input", strangers[0], names, way_out)
        self.check_inputs(flat := tree_leaves([positional, [named[name] for name in names if name in named]]))
        return flat

    @property
    def context_bytes(self) -> int:
        """The size of the context binaries of all methods."""
        return sum(len(part.data) for part in self._program.backend_delegate_data)

    @property
    def reuses_inputs(self) -> bool:
        """Whether a run may leave other values in the memory of its inputs."""
        return len(self.plan.chains[0].instructions) > 1

    @property
    def model_shapes(self) -> list[list[int]]:
        """The shapes of the inputs in the model's own layout."""
        shapes = [(slot.shape, self.formats.inputs.get(index)) for index, slot in enumerate(self.inputs) if slot]
        return [
            [shape[axis] for axis in TO_NCHW] if slot_format and slot_format.nhwc else list(shape)
            for shape, slot_format in shapes
        ]

    @property
    def takes_int64(self) -> bool:
        """Whether an input is int64."""
        return any(slot and slot.dtype == torch.int64 for slot in self.inputs)

    @property
    def has_state(self) -> bool:
        """Whether the method has a mutable buffer: a tensor with stored data and planned memory, or one in a
        delegate.
        """
        tensors = (value.val for value in self.plan.values if isinstance(value.val, schema.Tensor))
        is_planned = any(tensor.data_buffer_idx and tensor.allocation_info for tensor in tensors)
        return is_planned or any(b"mutbuf_" in context for context in self.contexts)

    def slot(self, index: int) -> Slot | None:
        """Returns the type of one of the method's values, or None if it is no tensor."""
        if not isinstance(value := self.plan.values[index].val, schema.Tensor):
            return None
        is_dynamic = value.shape_dynamism != schema.TensorShapeDynamism.STATIC
        return Slot(tuple(value.sizes), get_scalar_type(value.scalar_type), is_dynamic)

    @property
    def input_names(self) -> list[str]:
        """The names of the inputs. Empty if the file stores none, as after a stock lowering with positional inputs."""
        if not self.inputs:
            return []
        positional, keywords = json.loads(self.plan.container_meta_type.encoded_inp_str)[1]["children_spec"]
        names = json.loads(keywords["context"])
        return names if not positional["children_spec"] and len(names) == len(self.inputs) else []

    @property
    def qnn_version(self) -> tuple[int, int] | None:
        """The version of the compiler that built the file."""
        return qnn_version_in(self.contexts[0]) if self.contexts else None

    @property
    def missing_kernels(self) -> list[str]:
        """CPU operators that this machine's ExecuTorch runtime cannot run."""
        known = Runtime.get().operator_registry.operator_names
        return [name for name in self.cpu_kernels if name not in known]

    def check_inputs(self, inputs: Sequence[Any]) -> None:
        """Raises unless the inputs have the method's number, dtypes and shapes."""
        if len(inputs) != len(self.inputs):
            raise QnnPassesError(f"The program takes {len(self.inputs)} inputs, and {len(inputs)} were given.")
        for index, (value, slot) in enumerate(zip(inputs, self.inputs, strict=True)):
            if slot and not slot.takes(value):
                raise QnnPassesError(f"Input {index} must be {slot}, not {describe(value)}.")

    def tensor_slots(self, target: str) -> tuple[list[Slot], list[Slot]]:
        """Returns the inputs and outputs, for a target that passes only tensors of static shapes."""
        if None in self.inputs or None in self.outputs:
            way_out = "Wrap the model so that it does not."
            raise DeviceError(f"{target} passes tensors only, and this one takes or returns another value. {way_out}")
        if any(slot and slot.is_dynamic for slot in self.inputs):
            raise DeviceError(f"{target} needs static shapes. Run it through `lowered.run`, which sends such a build.")
        return list(filter(None, self.inputs)), list(filter(None, self.outputs))

    def require_soc(self, soc: str, device: str) -> None:
        """Raises unless the file was compiled for that chip."""
        if self.socs and soc not in self.socs:
            way_out = f"Lower it again with soc={soc!r}."
            raise DeviceError(f"The program was compiled for {', '.join(self.socs)}, and {device} has {soc}. {way_out}")


def _returns_constants(plan: schema.ExecutionPlan) -> bool:
    return not plan.inputs and not any(isinstance(value.val, schema.Tensor) for value in plan.values)


def qnn_version_in(binary: bytes) -> tuple[int, int] | None:
    """Returns the version from the build id, such as v2.51.0.260929, that QNN writes into libraries and binaries."""
    found = _BUILD_ID.search(binary)
    return (int(found[1]), int(found[2])) if found else None
