"""Joins a language model's step and its chunk into one method, which takes any number of tokens.

ExecuTorch's runner calls one method. This one loops over the tokens in the runtime's own instructions:

    done = 0
    while done < count:
        if the chunk suits what is left, and fits in the cache: run the chunk, and add its width to `done`
        else: run the step, and add 1

The backend finds a graph by the name of the running method, so both were compiled under that one name.
"""

import math
from dataclasses import replace
from typing import Any

from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from ..core.language import CHUNK, STEP
from ..internals import deserialize_pte_binary, serialize_pte_binary
from .memory import SEGMENT_ALIGNMENT

_ACTIVATIONS, _ALIGNMENT = 1, 16  # the planned buffer that holds no state, and the bytes that its tensors align to
_LISTS = schema.IntList, schema.TensorList, schema.OptionalTensorList  # their items are the indices of values


def with_prompt_loop(buffer: bytes, max_length: int) -> bytes:
    """Returns the .pte with its step and its chunk merged into one method."""
    file = deserialize_pte_binary(buffer)
    plans = {plan.name: plan for plan in file.program.execution_plan}
    plans[STEP] = _looping(plans[STEP], plans.pop(CHUNK), max_length)
    file.program.execution_plan = list(plans.values())
    return bytes(serialize_pte_binary(file, extract_delegate_segments=True, segment_alignment=SEGMENT_ALIGNMENT))


def _looping(step: schema.ExecutionPlan, chunk: schema.ExecutionPlan, max_length: int) -> schema.ExecutionPlan:
    code = _Assembler(step, chunk)
    tokens_like, start_like, logits_like = (step.values[index].val for index in (*step.inputs, *step.outputs))
    dynamic = schema.TensorShapeDynamism.DYNAMIC_BOUND
    tokens = code.tensor(replace(tokens_like, sizes=[1, max_length], shape_dynamism=dynamic))
    start, logits, done = code.tensor(start_like), code.tensor(logits_like), code.integer(0)
    count = code.call("aten::sym_size.int", tokens, code.integer(1))
    first = code.call("aten::_local_scalar_dense", start)
    final = code.scalar("sub", count, code.integer(1))
    code.call("executorch_prim::sub.Scalar", count, count, result=done)

    top = len(code.instructions)
    left, position = code.scalar("sub", count, done), code.scalar("add", first, done)

    def run(plan: schema.ExecutionPlan) -> None:
        width = _width(plan)
        (ids, own_start, *last), (uncached_logits,) = code.add_values(plan)
        index, end = code.tensor(replace(start_like, sizes=[width])), code.scalar("add", done, code.integer(width))
        code.write("aten::arange.start_out", done, end, code.integer(1), out=index)
        code.write("aten::clamp.out", index, code.value(schema.Null()), final, out=index)  # the last token pads
        code.write("aten::index_select.out", tokens, code.integer(1), index, out=ids)
        one = code.value(schema.IntList([code.integer(1)]))
        code.write("aten::full.out", one, position, out=own_start)
        for target in last:
            used = code.scalar("sym_min", left, code.integer(width))
            code.write("aten::full.out", one, code.scalar("sub", used, code.integer(1)), out=target)
        code.add_instructions(plan)
        code.call("aten::copy_", logits, uncached_logits, code.value(schema.Bool(False)), result=logits)
        code.call("executorch_prim::add.Scalar", done, code.integer(width), result=done)

    may_pad = len(chunk.inputs) > len(step.inputs)
    suits = code.scalar("ge", left, code.integer(2 if may_pad else _width(chunk)))
    fits = code.scalar("le", position, code.integer(max_length - _width(chunk)))
    to_step = [code.jump_unless(suits), code.jump_unless(fits)]
    run(chunk)
    to_end = code.jump_unless(code.value(schema.Bool(False)))
    code.land(*to_step)
    run(step)
    code.land(to_end)
    code.jump_unless(code.scalar("ge", done, count)).destination_instruction = top
    return code.plan([tokens, start], [logits])


def _width(plan: schema.ExecutionPlan) -> int:
    return plan.values[plan.inputs[0]].val.sizes[1]


class _Assembler:
    """Builds the plan of a method. Its parts take turns in the same memory, and its own tensors lie behind theirs."""

    def __init__(self, first: schema.ExecutionPlan, *others: schema.ExecutionPlan) -> None:
        sizes = [
            max(column) for column in zip(*(plan.non_const_buffer_sizes for plan in (first, *others)), strict=True)
        ]
        self._plan = replace(first, values=[], operators=[], delegates=[], non_const_buffer_sizes=sizes)
        self._offsets: dict[str, int] = {}  # of each part's values
        self.instructions: list[Any] = []

    def plan(self, inputs: list[int], outputs: list[int]) -> schema.ExecutionPlan:
        chain = schema.Chain(inputs, outputs, list(map(schema.Instruction, self.instructions)), None)
        return replace(self._plan, inputs=inputs, outputs=outputs, chains=[chain])

    def value(self, value: Any) -> int:
        self._plan.values.append(schema.EValue(value))
        return len(self._plan.values) - 1

    def integer(self, number: int) -> int:
        return self.value(schema.Int(number))

    def tensor(self, like: schema.Tensor) -> int:
        return self.value(self._with_memory(like))

    def _with_memory(self, tensor: schema.Tensor) -> schema.Tensor:
        sizes = self._plan.non_const_buffer_sizes
        offset = math.ceil(sizes[_ACTIVATIONS] / _ALIGNMENT) * _ALIGNMENT
        sizes[_ACTIVATIONS] = offset + math.prod(tensor.sizes) * get_scalar_type(tensor.scalar_type).itemsize
        place = schema.AllocationDetails(_ACTIVATIONS, offset % 2**32, offset // 2**32)
        return replace(tensor, allocation_info=place)

    def call(self, name: str, *arguments: int, result: int | None = None) -> int:
        """A kernel takes the value that it returns as its last argument."""
        result, (op, _, overload) = self.integer(0) if result is None else result, name.partition(".")
        self.instructions.append(schema.KernelCall(self._operator(schema.Operator(op, overload)), [*arguments, result]))
        return result

    def scalar(self, name: str, first: int, second: int) -> int:
        return self.call(f"executorch_prim::{name}.Scalar", first, second)

    def write(self, name: str, *arguments: int, out: int) -> None:
        self.call(name, *arguments, out, result=out)

    def _operator(self, operator: schema.Operator) -> int:
        if operator not in self._plan.operators:
            self._plan.operators.append(operator)
        return self._plan.operators.index(operator)

    def jump_unless(self, condition: int) -> schema.JumpFalseCall:
        self.instructions.append(jump := schema.JumpFalseCall(condition, -1))
        return jump

    def land(self, *jumps: schema.JumpFalseCall) -> None:
        for jump in jumps:
            jump.destination_instruction = len(self.instructions)

    def add_values(self, part: schema.ExecutionPlan) -> tuple[list[int], list[int]]:
        """Gives the part's inputs and outputs, which get memory if its caller was to bring that."""
        self._offsets[part.name] = offset = len(self._plan.values)
        for index, value in enumerate(value.val for value in part.values):
            if isinstance(value, _LISTS):
                value = replace(value, items=[item + offset * (item >= 0) for item in value.items])
            elif index in (*part.inputs, *part.outputs) and not value.allocation_info:
                value = self._with_memory(value)
            self.value(value)
        return [index + offset for index in part.inputs], [index + offset for index in part.outputs]

    def add_instructions(self, part: schema.ExecutionPlan) -> None:
        """With static shapes and no control flow, these only call kernels and delegates."""
        for call in (instruction.instr_args for instruction in part.chains[0].instructions):
            call = replace(call, args=[index + self._offsets[part.name] for index in call.args])
            if isinstance(call, schema.DelegateCall):
                call.delegate_index += len(self._plan.delegates)
            else:
                call.op_index = self._operator(part.operators[call.op_index])
            self.instructions.append(call)
        self._plan.delegates += part.delegates
