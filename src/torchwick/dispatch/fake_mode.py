"""`FakeMode`."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Self

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from torchwick.dispatch.dispatcher import Dispatcher, Route
from torchwick.dispatch.fake_tensor import FakeTensor, Memory, require_strided
from torchwick.dispatch.faking import Faking
from torchwick.dispatch.watching import watched
from torchwick.errors import Unsupported
from torchwick.host import torch_private
from torchwick.ir.types import TensorType


class FakeMode:
    """Inside `with FakeMode():`, every op on this thread makes `FakeTensor`s, and computes nothing.

    A real tensor may be used too. It is read as a fake, and never changed.
    """

    def __init__(self) -> None:
        self._dispatcher = Dispatcher(Route(Faking(frugal=True, folds_literals=True, shares_storage=True)), public=True)
        self._entries: list[contextlib.AbstractContextManager[None]] = []
        self._fakes = WeakTensorKeyDictionary()
        self._storages: weakref.WeakKeyDictionary[torch.UntypedStorage, FakeTensor] = weakref.WeakKeyDictionary()

    def __enter__(self) -> Self:
        self._entries.append(watched(self._dispatcher))
        self._entries[-1].__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._entries.pop().__exit__(None, None, None)

    def from_tensor(self, tensor: torch.Tensor) -> FakeTensor:
        """The fake of a tensor: the same one each time, and a view of its base's fake if it is a view."""
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"from_tensor() takes a tensor, not a {type(tensor).__name__}")
        if isinstance(tensor, FakeTensor):
            return tensor
        with torch_private.modes_set_aside(), torch_private.functions_disabled(), torch.inference_mode(False):
            try:
                require_strided(tensor)
            except Unsupported as reason:
                raise reason.for_user() from None
            state = TensorType.of(tensor, int(tensor.storage_offset())), tensor.requires_grad
            if self._fakes.get(tensor, [None])[0] != state:
                self._fakes[tensor] = state, self._make(tensor, state[0])
        fake: FakeTensor = self._fakes[tensor][1]
        return fake

    def _make(self, tensor: torch.Tensor, type: TensorType) -> FakeTensor:
        base = torch_private.base_of(tensor)
        if base is not None and (base.dtype, base.is_conj(), base.is_neg()) == (type.dtype, type.conj, type.neg):
            source = self.from_tensor(base)
            with self._dispatcher, torch.set_grad_enabled(not tensor.is_leaf):
                fake = source.as_strided(type.shape, type.strides, type.offset)
        else:
            fake = fake_like(tensor, type, Memory())
            sibling = self._storages.setdefault(tensor.untyped_storage(), fake)
            fake.memory = sibling.memory
            torch_private.share_storage(fake, sibling)
        assert isinstance(fake, FakeTensor)
        return fake.requires_grad_() if tensor.requires_grad and not fake.requires_grad else fake  # type: ignore[return-value]


FakeTensor.default_mode = FakeMode


def fake_like(tensor: torch.Tensor, type: TensorType, memory: Memory) -> FakeTensor:
    """A fake that autograd treats as it does `tensor`."""
    fake = FakeTensor.of_type(type, memory, tensor.is_leaf and tensor.requires_grad)
    if not tensor.is_leaf:
        mark_as_computed(fake)
    if isinstance(tensor, torch.nn.Parameter):
        torch_private.mark_as_parameter(fake)
    return fake


def mark_as_computed(fake: FakeTensor) -> None:
    """Lets a fake take gradients and still be written to, unlike a leaf. Its autograd graph leads nowhere."""
    with torch.enable_grad(), torch_private.modes_set_aside(), torch_private.functions_disabled():
        _Computed.apply(fake, torch.ones(0, requires_grad=True))  # type: ignore[no-untyped-call]


class _Computed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fake: FakeTensor, anchor: torch.Tensor) -> FakeTensor:
        ctx.mark_dirty(fake)
        return fake

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[None, None]:
        return None, None
