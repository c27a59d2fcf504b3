"""The launches that `tests.gpu.compile_ahead` compiles.

Each module here has a function `launch(case)`, which calls the package's own launch code on meta
tensors of their real sizes. No kernel runs, so the results mean nothing.
"""

from dataclasses import dataclass

import torch

META = torch.device("meta")


@dataclass(frozen=True)
class Shape:
    """One rank's share of a model."""

    name: str
    layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int = 128256
    dtype: torch.dtype = torch.bfloat16


SHAPES = (
    Shape("1B", 16, 2048, 8192, 32, 8, 64),
    Shape("8B", 32, 4096, 14336, 32, 8, 128),
    Shape("70B/2", 80, 8192, 14336, 32, 4, 128),
)


@dataclass(frozen=True)
class Case:
    shape: Shape
    architecture: str

    @property
    def is_first_shape(self):
        """Kernels for other families launch their own shapes only then, once for each architecture."""
        return self.shape is SHAPES[0]

    @property
    def fp8(self):
        """The type of the architecture's FP8 arithmetic, or None if it has none."""
        types = {"gfx90a": None, "gfx942": torch.float8_e4m3fnuz}
        return types.get(self.architecture, torch.float8_e4m3fn)

    def empty(self, *size, dtype=None):
        return torch.empty(size, dtype=dtype or self.shape.dtype, device=META)
