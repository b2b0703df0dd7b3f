"""PyTorch's OpInfo database as plain calls, and what it means for a result to match eager's."""

import functools
import random
from dataclasses import dataclass

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_utils import noncontiguous_like
from torch.utils import _pytree as pytree

CUDA_ONLY = ("jiterator_",)
UNINITIALISED = ("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided")
UNINITIALISED += ("resize_", "resize_as_")
RELATIVE_TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 1.6e-2, torch.float64: 1e-7, torch.complex128: 1e-7}


def entries():
    usable = [op for op in op_db if op.supports_dtype(torch.float32, "cpu") and not op.name.startswith(CUDA_ONLY)]
    return {op.full_name: op for op in usable}


def _seeded(op, *args, **kwargs):
    return op(*args, **kwargs)


def unwrap_seeding():
    """OpInfo reseeds around random ops, which is no part of the op. Every run here is seeded from outside."""
    from torch.testing._internal import common_methods_invocations

    common_methods_invocations.wrapper_set_seed = _seeded


@dataclass
class Sample:
    function: object  # of the tensors alone
    tensors: list
    has_values: bool
    arguments: object  # from the tensors to the op's args and kwargs

    def fresh_tensors(self):
        """Copies with the same strides and offsets, since an op may write to its arguments."""
        with torch.no_grad():
            return [_copy(tensor).requires_grad_(tensor.requires_grad) for tensor in self.tensors]

    def run(self, function):
        tensors = self.fresh_tensors()
        torch.manual_seed(0)
        return function(*tensors), tensors

    def assert_matches(self, got, want, values=True):
        (got, got_structure), (want, want_structure) = pytree.tree_flatten(got), pytree.tree_flatten(want)
        assert got_structure == want_structure, f"{got_structure}, not {want_structure}"
        for mine, theirs in zip(got, want):
            if not isinstance(theirs, torch.Tensor):
                assert mine == theirs or (mine != mine and theirs != theirs), f"{mine}, not {theirs}"
                continue
            assert _metadata(mine) == _metadata(theirs), f"{_metadata(mine)}, not {_metadata(theirs)}"
            if values and self.has_values:
                _assert_close(mine, theirs)

    def is_as_accurate(self, got, want):
        """Where a problem is ill-conditioned, eager is off too. Then both are measured against float64."""
        self.assert_matches(got, want, values=False)
        widened = [tensor.double() if tensor.is_floating_point() else tensor for tensor in self.fresh_tensors()]
        torch.manual_seed(0)
        exact = self.function(*widened), widened
        for mine, theirs, truth in zip(*map(pytree.tree_leaves, (got, want, exact))):
            if isinstance(truth, torch.Tensor) and not mine.allclose(theirs, 0, 0, equal_nan=True):
                errors = [(tensor.double() - truth).abs().max() for tensor in (mine, theirs)]
                if not (truth.is_floating_point() and errors[0] <= 4 * errors[1]):
                    return False
        return True


def _copy(tensor):
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        return tensor.clone()
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _metadata(tensor):
    has_strides = tensor.layout == torch.strided and tensor.numel()
    strides = [step for size, step in zip(tensor.shape, tensor.stride()) if size > 1] if has_strides else None
    return tuple(tensor.shape), tensor.dtype, tensor.device, tensor.layout, strides, tensor.is_conj()


def _assert_close(got, want):
    """PyTorch's own tolerances. A sum may be reordered, so one rounding of the largest value is allowed on top."""
    if want.layout != torch.strided or want.dtype == torch.complex32:
        got, want = (tensor.to_dense().to(torch.complex64) for tensor in (got, want))
    if not (want.is_floating_point() or want.is_complex()) or not want.numel():
        assert torch.equal(got, want), f"{got}, not {want}"
        return
    rounding = torch.finfo(want.dtype).eps * float(want.detach().abs().nan_to_num(0, 0, 0).max())
    relative = RELATIVE_TOLERANCE.get(want.dtype, 1.3e-6)
    torch.testing.assert_close(got, want, rtol=relative, atol=min(relative * 10, 1e-5) + rounding, equal_nan=True)


def samples(op, dtype, limit, contiguous=True, requires_grad=False):
    """At most `limit` of an entry's samples, the same on every run."""
    torch.manual_seed(0)
    found = list(op.sample_inputs("cpu", dtype, requires_grad=requires_grad))
    if limit and len(found) > limit:
        found = random.Random(op.full_name).sample(found, limit)
    return [_as_sample(op, (given.input, *given.args), given.kwargs, contiguous, requires_grad) for given in found]


def _as_sample(op, args, kwargs, contiguous, requires_grad):
    places = []

    def hollow(value):
        if isinstance(value, torch.Tensor):
            laid_out = value if contiguous or value.layout != torch.strided else noncontiguous_like(value)
            places.append(laid_out.detach().requires_grad_(requires_grad and value.requires_grad))
            return _Place(len(places) - 1)
        return _map(hollow, value)

    template, call = hollow((args, kwargs)), op.op

    def function(*tensors):
        args, kwargs = _fill(template, tensors)
        return call(*args, **kwargs)

    return Sample(function, places, op.name not in UNINITIALISED, functools.partial(_fill, template))


@dataclass
class _Place:
    number: int


def _map(change, value):
    if type(value) is dict:
        return {key: change(item) for key, item in value.items()}
    return type(value)([change(item) for item in value]) if type(value) in (list, tuple) else value


def _fill(template, tensors):
    return tensors[template.number] if type(template) is _Place else _map(lambda part: _fill(part, tensors), template)
