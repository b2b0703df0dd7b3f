"""The gradient of a product with a quantized weight, which itself gets none. Rounding the input counts as exact."""

from __future__ import annotations

from typing import Any

import torch

from torchwick.autograd.regions import call_in_forward
from torchwick.host import torch_private
from torchwick.ops import primitives
from torchwick.ops.quantized import dequantize, quantized_product
from torchwick.ops.table import aten


@primitives.PrimitiveOp
def product_as_one_node(*arguments: Any) -> Any:
    """`quantized_product`, of which autograd keeps the weight only as it is stored."""
    if torch_private.transforms_active():  # which need to see PyTorch's own ops
        return quantized_product.run(*arguments)
    if not primitives.needs_autograd(arguments):
        return quantized_product(*arguments)
    return torch_private.native_apply.__get__(None, _QuantizedProduct)(*arguments)


quantized_product.with_autograd = product_as_one_node


class _QuantizedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        x, values, scales, _, *ctx.settings = arguments
        ctx.input_shape = x.shape
        ctx.save_for_backward(values, scales)
        return call_in_forward(quantized_product, arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        grad = grads[0].float()
        precision, shape, *window = ctx.settings
        for_x = for_bias = None
        if ctx.needs_input_grad[0]:
            values, scales = ctx.saved_tensors
            weight = dequantize(values, scales, precision, shape)
            for_x = _through_convolution(grad, ctx.input_shape, weight, window) if grad.ndim > 2 else grad @ weight
        if ctx.needs_input_grad[3]:
            for_bias = grad.sum([0, *range(2, grad.ndim)])
        return for_x, None, None, for_bias, *[None] * len(ctx.settings)


def _through_convolution(grad: torch.Tensor, input_shape: Any, weight: torch.Tensor, window: Any) -> Any:
    x = grad.new_zeros(()).expand(input_shape)
    wanted = True, False, False
    return aten.convolution_backward(grad, x, weight, None, *window, False, [0] * (grad.ndim - 2), 1, wanted)[0]
