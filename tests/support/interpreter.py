"""Makes Triton's interpreter compute in bfloat16 and FP8 as a GPU does.

NumPy has neither type. As it comes, the interpreter truncates to bfloat16, rounds FP8 wrongly, and
multiplies the bits of bfloat16 matrices as integers.
"""

import functools

import numpy as np
import torch


@functools.cache
def mend_interpreter():
    import triton.language as tl
    from triton.runtime import interpreter

    torch_types = {
        tl.float32: torch.float32,
        tl.float16: torch.float16,
        tl.bfloat16: torch.bfloat16,
        tl.float8e4nv: torch.float8_e4m3fn,
        tl.float8e4b8: torch.float8_e4m3fnuz,
    }

    def convert(data, source, target, rounding_mode=None):
        tensor = torch.from_numpy(np.array(data).reshape(-1).view(np.uint8))
        converted = tensor.view(torch_types[source]).float().to(torch_types[target])
        bits = converted.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}")
        return bits.reshape(data.shape)

    stock_dot = interpreter.InterpreterBuilder.create_dot

    def widened(operand):
        if operand.dtype.scalar != tl.bfloat16:
            return operand
        data = convert(operand.data, tl.bfloat16, tl.float32).view(np.float32)
        return interpreter.TensorHandle(data, tl.float32)

    def create_dot(builder, left, right, *others):
        return stock_dot(builder, widened(left), widened(right), *others)

    interpreter._convert_float = convert
    interpreter.InterpreterBuilder.create_dot = create_dot
