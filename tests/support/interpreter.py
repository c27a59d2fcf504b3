"""Makes Triton's interpreter compute in bfloat16 and FP8 as a GPU does, and makes it quicker.

NumPy has neither type. As it comes, the interpreter truncates to bfloat16, rounds FP8 wrongly, and
multiplies the bits of bfloat16 matrices as integers. Its products also sum a row in an order that
depends on the row's place, which a GPU's do not.
"""

import dataclasses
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

    def widened(operand):
        if operand.dtype.scalar not in torch_types or operand.dtype.scalar == tl.float32:
            return operand.data
        return convert(operand.data, operand.dtype.scalar, tl.float32).view(np.float32)

    def create_dot(builder, left, right, accumulator, *options):
        # Unlike matmul, einsum does not call BLAS.
        operands = (np.ascontiguousarray(widened(operand)) for operand in (left, right))
        product = np.einsum("...mk,...kn->...mn", *operands, dtype=accumulator.data.dtype)
        return interpreter.TensorHandle(product + accumulator.data, accumulator.dtype.scalar)

    interpreter._convert_float = convert
    interpreter.InterpreterBuilder.create_dot = create_dot
    _add_fnuz(interpreter)
    _skip_repeated_work(interpreter)


def _add_fnuz(interpreter):
    """The interpreter's table of types lacks MI300's FP8."""
    stock_patch = interpreter._patch_lang_core

    def patch(language, scope):
        stock_patch(language, scope)
        to_ir = language.dtype.to_ir
        scope.set_attr(
            language.dtype,
            "to_ir",
            lambda dtype, builder: dtype if dtype.is_fp8e4b8() else to_ir(dtype, builder),
        )

    interpreter._patch_lang_core = patch


def _skip_repeated_work(interpreter):
    # Each integer operation would compute a check for overflow, which only a debug build looks at.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # Each call of a function such as `tl.sum` would patch the whole language again.
    patched_modules = set()
    stock_launch = interpreter.GridExecutor.__call__
    stock_call = interpreter.InterpretedFunction.__call__

    def launch(executor, *arguments, **options):
        patched_modules.clear()
        return stock_launch(executor, *arguments, **options)

    def call(function, *arguments, **options):
        if function.fn.__module__ in patched_modules:
            return function.rewrite()(*arguments, **options)
        patched_modules.add(function.fn.__module__)
        return stock_call(function, *arguments, **options)

    interpreter.GridExecutor.__call__ = launch
    interpreter.InterpretedFunction.__call__ = call
