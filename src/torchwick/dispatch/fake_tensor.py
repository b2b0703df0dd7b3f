"""A tensor with a type and no data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from torchwick import torch_private
from torchwick.errors import Unsupported
from torchwick.ir.types import TensorType


@dataclass(eq=False, slots=True)
class Memory:
    """Stands for a storage: fakes that share one are views of each other."""

    belongs_to_caller: bool = False


class FakeTensor(torch.Tensor):
    """PyTorch's argument parsing, composite ops and autograd all work on it. A `Dispatcher` must answer for it."""

    tensor_type: TensorType
    memory: Memory
    constant: torch.Tensor | None = None

    __torch_function__ = torch_private.disabled_torch_function

    @staticmethod
    def of_type(type: TensorType, memory: Memory | None = None, requires_grad: bool = False) -> FakeTensor:
        fake: FakeTensor = torch_private.make_wrapper_subclass(
            FakeTensor,
            type.shape,
            strides=type.strides,
            storage_offset=type.offset,
            dtype=type.dtype,
            device=type.device,
            requires_grad=requires_grad,
        )
        if type.conj or type.neg:
            torch_private.set_conj(fake, type.conj)
            torch_private.set_neg(fake, type.neg)
        fake.tensor_type, fake.memory = type, memory or Memory()
        return fake

    @staticmethod
    def of_constant(tensor: torch.Tensor) -> FakeTensor:
        require_strided(tensor)
        fake = FakeTensor.of_type(TensorType.of(tensor))
        fake.constant = tensor
        return fake

    def retype(self, type: TensorType) -> None:
        with torch_private.dispatch_disabled(), torch.no_grad():
            self.as_strided_(type.shape, type.strides, type.offset)
        self.tensor_type = type

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise Unsupported(f"`{op}` was applied to a tensor in a way that cannot be recorded")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FakeTensor({self.tensor_type})"


def require_strided(tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or torch_private.is_wrapped(tensor):
        raise Unsupported("sparse, nested, quantized and wrapped tensors cannot be captured")


def type_of(fake: FakeTensor) -> TensorType:
    return fake.tensor_type
