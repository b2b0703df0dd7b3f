"""The tensor subclass of a quantized weight. Products read it as it is stored; any other op sees it dequantized."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from torchwick.autograd.quantized import product_as_one_node
from torchwick.host import torch_private
from torchwick.ir.graph import leaves, map_leaves
from torchwick.ops import quantized
from torchwick.ops.table import aten
from torchwick.quantization import rounding

DTYPES = torch.float32, torch.bfloat16, torch.float16  # of the weights that are quantized


class QuantizedWeight(torch.Tensor):
    """It has the shape and dtype of the weight that it stands for. `ops.quantized` has the layout of its two parts.

    `stored_shape` is [N, C, *taps], with the inputs along C. A matrix that `is_transposed` shows itself as [C, N].
    """

    codes: torch.Tensor
    scales: torch.Tensor | None
    precision: str
    stored_shape: tuple[int, ...]
    is_transposed: bool

    def __new__(
        cls,
        codes: torch.Tensor,
        scales: torch.Tensor | None,
        precision: str,
        stored_shape: tuple[int, ...],
        is_transposed: bool,
        dtype: torch.dtype,
    ) -> QuantizedWeight:
        shape = stored_shape[::-1] if is_transposed else stored_shape
        # Code that takes the storage for the data, as safetensors does, must not be told that there is any.
        options = {"dtype": dtype, "device": codes.device, "storage_size": 0}
        weight: QuantizedWeight = torch_private.make_wrapper_subclass(cls, shape, **options)
        weight.codes = codes
        weight.scales = scales
        weight.precision = precision
        weight.stored_shape = stored_shape
        weight.is_transposed = is_transposed
        return weight

    @staticmethod
    def of(
        weight: torch.Tensor, precision: str, is_transposed: bool = False, importance: torch.Tensor | None = None
    ) -> QuantizedWeight:
        rows = weight.t() if is_transposed else weight
        codes, scales = rounding.stored(rows, precision, importance)
        return QuantizedWeight(codes, scales, precision, tuple(rows.shape), is_transposed, weight.dtype)

    def dequantize(self) -> torch.Tensor:
        rows = quantized.dequantize(self.codes, self.scales, self.precision, self.stored_shape)
        return (rows.t() if self.is_transposed else rows).to(self.dtype).contiguous()

    def remade(
        self, part: Callable[[torch.Tensor], torch.Tensor], dtype: torch.dtype | None = None, flips: bool = False
    ) -> QuantizedWeight:
        scales = None if self.scales is None else part(self.scales)
        form = self.precision, self.stored_shape, self.is_transposed != flips
        return QuantizedWeight(part(self.codes), scales, *form, dtype or self.dtype)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = ["codes"] if self.scales is None else ["codes", "scales"]
        return names, (self.precision, self.stored_shape, self.is_transposed, self.dtype)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Any], form: Any, shape: Any, strides: Any) -> QuantizedWeight:
        return QuantizedWeight(parts["codes"], parts.get("scales"), *form)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.precision}, shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Products are taken here, above autograd, so that a capture can follow their gradients."""
        kwargs = kwargs or {}
        if function in _FUNCTIONS and any(kind is not cls and kind is not torch.Tensor for kind in types):
            return _on_dequantized(function, args, kwargs)
        with torch_private.overrides_disabled():
            result = _FUNCTIONS[function](*args, **kwargs) if function in _FUNCTIONS else NotImplemented
            return function(*args, **kwargs) if result is NotImplemented else result

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        result = _OPS[op](*args, **kwargs) if op in _OPS else NotImplemented
        if result is not NotImplemented:
            return result
        written = args[0] if op.overloadpacket.__name__.endswith("_") else kwargs.get("out")
        return _on_dequantized(op, args, kwargs, written)


# So that `torch.load` opens a quantized `state_dict` by default.
torch.serialization.add_safe_globals([QuantizedWeight])


def _on_dequantized(function: Any, args: Any, kwargs: Any, written: Any = None) -> Any:
    """A weight that is `written` to is quantized again afterwards."""
    targets = {id(weight): (weight, weight.dequantize()) for weight in leaves(QuantizedWeight, [written])}

    def dequantized(weight: QuantizedWeight) -> torch.Tensor:
        # Without targets no `id` is taken, which in a capture would tie the graph to this very weight.
        return targets[id(weight)][1] if targets and id(weight) in targets else weight.dequantize()

    args, kwargs = map_leaves(QuantizedWeight, dequantized, (args, kwargs))
    result = function(*args, **kwargs)
    for weight, contents in targets.values():
        _copy(weight, contents)
        result = weight if result is contents else result
    return result


def _copy(weight: Any, source: Any, non_blocking: bool = False) -> Any:
    if type(weight) is not QuantizedWeight:
        return NotImplemented
    if type(source) is not QuantizedWeight or weight.__tensor_flatten__()[1][:3] != source.__tensor_flatten__()[1][:3]:
        contents = torch.empty(weight.shape, device=weight.device).copy_(source)
        source = QuantizedWeight.of(contents, weight.precision, weight.is_transposed)
    for name in weight.__tensor_flatten__()[0]:
        getattr(weight, name).copy_(getattr(source, name))
    return weight


def _set_items(weight: Any, key: Any, value: Any) -> Any:
    _on_dequantized(torch.Tensor.__setitem__, (weight, key, value), {}, weight)


def _set_data(weight: Any, source: torch.Tensor) -> None:
    """PyTorch's own would replace only the shape and the dtype."""
    if type(weight) is not QuantizedWeight:
        weight.data = source.dequantize()
        return
    if type(source) is not QuantizedWeight:
        source = QuantizedWeight.of(source, weight.precision, weight.is_transposed)
    weight.data = source
    vars(weight).update({name: getattr(source, name) for name in QuantizedWeight.__annotations__})


def _share_memory(weight: QuantizedWeight) -> QuantizedWeight:
    weight.remade(torch.Tensor.share_memory_)
    return weight


def _converted(weight: QuantizedWeight, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    if dtype not in (None, torch.float64, *DTYPES):
        return NotImplemented
    return weight.remade(lambda part: part.to(device or part.device, copy=True), dtype)


def _permuted(weight: QuantizedWeight, order: Sequence[int]) -> Any:
    if weight.ndim != 2 or list(order) not in ([1, 0], [-1, -2]):
        return NotImplemented
    return weight.remade(lambda part: part, flips=True)


# Products. Each leaves the calls that it does not cover, invalid ones included, to the dequantized weight.


def _product(x: Any, weight: Any, bias: Any, window: Sequence[Any] = ((), (), ())) -> Any:
    count, channels, *_ = weight.stored_shape
    if type(x) is QuantizedWeight or type(bias) is QuantizedWeight or x.ndim != len(weight.stored_shape):
        return NotImplemented
    if x.shape[1] != channels or not x.numel() or (bias is not None and bias.shape != (count,)):
        return NotImplemented
    if x.dtype in DTYPES and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    elif x.dtype != weight.dtype or (bias is not None and bias.dtype != x.dtype):
        return NotImplemented
    return product_as_one_node(x, weight.codes, weight.scales, bias, weight.precision, weight.stored_shape, *window)


def _linear(input: Any, weight: Any, bias: Any = None, is_transposed: bool = False) -> Any:
    if type(weight) is not QuantizedWeight or weight.is_transposed != is_transposed:
        return NotImplemented
    if not input.ndim or not input.numel():
        return NotImplemented
    result = _product(input.reshape(-1, input.shape[-1]), weight, bias)
    return result if result is NotImplemented else result.view(*input.shape[:-1], result.shape[1])


def _matmul(input: Any, other: Any, *, out: Any = None) -> Any:
    return _linear(input, other, None, True) if out is None else NotImplemented


def _addmm(input: Any, mat1: Any, mat2: Any, *more: Any, **options: Any) -> Any:
    return NotImplemented if more or options or mat1.ndim != 2 else _linear(mat1, mat2, input, True)


def _mm(input: Any, mat2: Any, *more: Any, **options: Any) -> Any:
    return _addmm(None, input, mat2, *more, **options)


def _convolution(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Any:
    if type(weight) is not QuantizedWeight or weight.ndim < 3 or groups != 1 or isinstance(padding, str):
        return NotImplemented
    rank = weight.ndim - 2
    window = [(each,) * rank if isinstance(each, int) else tuple(each) for each in (stride, padding, dilation)]
    return _product(input, weight, bias, window)


def _any_convolution(*arguments: Any) -> Any:
    *ordinary, is_transposed, _, groups = arguments
    return NotImplemented if is_transposed or groups != 1 else _convolution(*ordinary)


def _embedding(input: Any, weight: Any, *, max_norm: Any = None, **for_gradients: Any) -> Any:
    if type(weight) is not QuantizedWeight or weight.is_transposed or weight.ndim != 2 or max_norm is not None:
        return NotImplemented
    numbers = torch.arange(weight.stored_shape[0], device=weight.device)
    rows = torch.embedding(numbers.unsqueeze(1), input).squeeze(-1)  # which refuses those that are out of range
    found = quantized.dequantize_rows(weight.codes, weight.scales, weight.precision, weight.stored_shape, rows)
    return found.to(weight.dtype).contiguous()


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    **dict.fromkeys([torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__], _matmul),
    **dict.fromkeys([torch.mm, torch.Tensor.mm], _mm),
    **dict.fromkeys([torch.addmm, torch.Tensor.addmm], _addmm),
    **dict.fromkeys([functional.conv1d, functional.conv2d, functional.conv3d], _convolution),
    # The rest would reach for memory that the wrapper does not have.
    torch.Tensor.__getitem__: lambda *args: _on_dequantized(torch.Tensor.__getitem__, args, {}),
    torch.Tensor.__setitem__: _set_items,
    vars(torch_private.TensorBase)["data"].__set__: _set_data,
    torch.Tensor.tolist: lambda weight: weight.dequantize().tolist(),
    torch.Tensor.numpy: lambda weight, **options: weight.dequantize().numpy(**options),
    torch.Tensor.share_memory_: _share_memory,
}
_OPS: dict[Any, Callable[..., Any]] = {
    aten.linear.default: _linear,
    aten.matmul.default: _matmul,
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
    aten.convolution.default: _any_convolution,
    **dict.fromkeys([aten.detach.default, aten.alias.default], lambda weight: weight.remade(lambda part: part)),
    aten.clone.default: lambda weight, **options: weight.remade(torch.clone),
    aten._to_copy.default: _converted,
    aten.copy_.default: _copy,
    aten.permute.default: _permuted,
    aten.t.default: lambda weight: _permuted(weight, [1, 0]),
    aten.transpose.int: lambda weight, a, b: _permuted(weight, [1, 0] if (a - b) % 2 else []),
}
