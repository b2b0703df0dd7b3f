"""A tensor with a type and no data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.overrides import handle_torch_function, has_torch_function_unary

from torchwick.dispatch import devices
from torchwick.errors import Unsupported
from torchwick.host import torch_private
from torchwick.ir.graph import leaves
from torchwick.ir.symint import for_torch
from torchwick.ir.types import CPU, TensorType


@dataclass(eq=False, slots=True)
class Memory:
    """Stands for a storage: fakes that share one are views of each other."""

    belongs_to_caller: bool = False
    is_absent_gradient: bool = False  # zeros that autograd made in place of one
    is_literal: bool = False  # the program's text alone decides its contents, which the fakes' payloads hold


class FakeTensor(torch.Tensor):
    """A tensor that has eager's shape, dtype, strides and device, and no memory. `FakeMode` makes them."""

    tensor_type: TensorType
    memory: Memory
    constant: torch.Tensor | None = None  # the real tensor from outside that it stands for
    payload: torch.Tensor | None = None  # its values, where they are computed too
    may_be_another: bool = False  # a branch or a loop passed it on, so which object it is depends on the run
    is_traced: bool = False  # a node of some graph made it

    default_mode: ClassVar[Callable[[], Any]]  # `FakeMode`, which is built on this class and so puts itself here

    __torch_function__ = torch_private.disabled_torch_function

    @staticmethod
    def of_type(type: TensorType, memory: Memory | None = None, requires_grad: bool = False) -> FakeTensor:
        if torch.is_inference_mode_enabled():  # an inference tensor could not become a view of an ordinary one
            with torch.inference_mode(False):
                return FakeTensor.of_type(type, memory, requires_grad)
        seen = type
        device = type.device if type.device == CPU else devices.for_cpp(type.device)
        symbolic = type.is_symbolic
        if symbolic:
            seen = type.map_sizes(for_torch)
        fake: FakeTensor = torch_private.make_wrapper_subclass(
            FakeTensor if device is type.device and type.layout is torch.strided else DisguisedTensor,
            seen.shape,
            strides=seen.strides,
            storage_offset=seen.offset,
            dtype=type.dtype,
            device=device,
            requires_grad=requires_grad,
            storage_size=0 if symbolic else None,
        )
        if type.conj or type.neg:
            torch_private.set_conj(fake, type.conj)
            torch_private.set_neg(fake, type.neg)
        fake.tensor_type = type
        fake.memory = memory or Memory()
        return fake

    @staticmethod
    def of_constant(tensor: torch.Tensor) -> FakeTensor:
        with torch_private.functions_disabled():
            require_strided(tensor)
            fake = FakeTensor.of_type(TensorType.of(tensor), Memory(belongs_to_caller=True))
        fake.constant = tensor
        return fake

    def retype(self, type: TensorType) -> None:
        self.become(FakeTensor.of_type(type, self.memory))

    def become(self, other: FakeTensor) -> None:
        """Takes on the type and memory of `other`, and keeps its own place in the autograd graph."""
        with torch_private.dispatch_disabled(), torch_private.functions_disabled():
            self.data = other
        self.tensor_type = other.tensor_type
        self.memory = other.memory
        self.__class__ = type(other)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only outside every mode."""
        with cls.default_mode():
            return op(*args, **(kwargs or {}))

    def as_subclass(self, cls: Any) -> Any:
        """PyTorch's own would give the new fake another class."""
        if cls is torch.Tensor:
            return torch.ops.aten.alias.default(self)
        if has_torch_function_unary(self):
            return handle_torch_function(FakeTensor.as_subclass, (self,), self, cls)
        return super().as_subclass(cls)

    def __copy__(self) -> torch.Tensor:
        return self.detach().requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if has_torch_function_unary(self):  # a mode may be recording
            return handle_torch_function(FakeTensor.__deepcopy__, (self,), self, memo)
        copy = FakeTensor.of_type(self.tensor_type, requires_grad=self.requires_grad)
        if isinstance(self, torch.nn.Parameter):
            torch_private.mark_as_parameter(copy)
        memo[id(self)] = copy
        return copy

    def __repr__(self) -> str:  # type: ignore[override]
        if has_torch_function_unary(self):
            return str(handle_torch_function(FakeTensor.__repr__, (self,), self))
        return f"FakeTensor({self.tensor_type})"


class DisguisedTensor(FakeTensor):
    """A fake whose device or layout PyTorch's C++ must not see."""

    default_mode: ClassVar[Callable[[], Any]]  # `FakeMode`, which is built on this class and so puts itself here

    __torch_function__ = torch_private.disabled_torch_function

    device: Any = property(lambda self: self.tensor_type.device)
    layout: Any = property(lambda self: self.tensor_type.layout)
    is_sparse: Any = property(lambda self: self.layout is torch.sparse_coo)
    is_cpu: Any = property(lambda self: self.device.type == "cpu")
    is_cuda: Any = property(lambda self: self.device.type == "cuda")

    def get_device(self) -> int:
        return -1 if self.device.index is None else int(self.device.index)


def is_tensor_subclass(kind: type) -> bool:
    """Of the user's."""
    if not issubclass(kind, torch.Tensor) or issubclass(kind, FakeTensor):
        return False
    return kind is not torch.Tensor and kind is not torch.nn.Parameter


def is_wrapper_subclass(kind: Any) -> bool:
    """Whether it only wraps other tensors, by PyTorch's convention for those that can be traced."""
    has_dispatch = is_tensor_subclass(kind) and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return has_dispatch and hasattr(kind, "__tensor_flatten__")


def as_fake(tensor: torch.Tensor) -> FakeTensor:
    return tensor if isinstance(tensor, FakeTensor) else FakeTensor.of_constant(tensor)


def original(tensor: torch.Tensor) -> torch.Tensor:
    """The object that the program holds."""
    constant = tensor.constant if isinstance(tensor, FakeTensor) else None
    return tensor if constant is None else constant


def require_strided(tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided:
        raise Unsupported("sparse tensors cannot be captured")
    require_typed(tensor)


def require_typed(tensor: torch.Tensor) -> None:
    is_wrapped = not isinstance(tensor, FakeTensor) and torch_private.is_wrapped(tensor)
    if tensor.is_nested or tensor.is_quantized or is_wrapped:
        raise Unsupported("nested, quantized and wrapped tensors cannot be captured")


def require_no_sparse_fakes(arguments: Any) -> None:
    """A sparse fake can be made and returned, but C++ would take it for a strided one."""
    for fake in leaves(DisguisedTensor, arguments):
        require_strided(fake)
