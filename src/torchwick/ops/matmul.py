"""Matrix products."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchwick.host.target import AVX512_VNNI, host_has
from torchwick.ir.scalar import FLOATS, Number, Scalar, dot, working_dtype
from torchwick.ir.sizes import typical
from torchwick.ir.types import TensorType
from torchwick.ops import strides
from torchwick.ops.table import At, Call, Kind, Operand, Tiling, aten, composite, primitive, require, require_accepted

_WIDEST_INTEGER_PRODUCT = 64  # ours has no register tiles
_EXACT_K = 2**24 // 128**2


def _product(at: At, left: Operand, right: Operand) -> Scalar:
    *batch, row, column = at.point
    depth = at.new_var(left.shape[-1])
    dtype = working_dtype(left.dtype)
    return dot([depth], left[*batch, row, depth.index].to(dtype), right[*batch, depth.index, column].to(dtype))


@primitive(aten.mm.default, aten.bmm.default, kind=Kind.MATMUL)
class Product:
    @staticmethod
    def rule(call: Call, left: TensorType, right: TensorType) -> TensorType:
        require(left.ndim == right.ndim >= 2 and left.dtype == right.dtype)
        require(left.shape[:-2] == right.shape[:-2] and left.shape[-1] == right.shape[-2])
        is_wide = min(typical(left.shape[-2]), typical(right.shape[-1])) > _WIDEST_INTEGER_PRODUCT
        require(left.dtype in FLOATS or not is_wide)
        return TensorType.dense(call.probe(), (*left.shape[:-1], right.shape[-1]))

    @staticmethod
    def element(at: At, left: Operand, right: Operand) -> Scalar:
        return _product(at, left, right).to(at.type.dtype)

    @staticmethod
    def tiling(at: At, *args: Any, **kwargs: Any) -> Tiling:
        *batch, row, column = variables = [at.new_var(size) for size in at.type.shape]
        return Tiling(tuple(batch), row, column, tuple(var.index for var in variables))


@primitive(aten.addmm.default, aten.baddbmm.default, kind=Kind.MATMUL)
class BiasedProduct:
    @staticmethod
    def rule(call: Call, bias: TensorType, left: TensorType, right: TensorType, **scales: Number) -> TensorType:
        result = Product.rule(call, left, right)
        require(bias.dtype == left.dtype and strides.broadcast_shapes([bias.shape, result.shape]) == result.shape)
        require(scales.get("alpha", 1) != 0)
        return result

    @staticmethod
    def element(at: At, bias: Operand, left: Operand, right: Operand, beta: Number = 1, alpha: Number = 1) -> Scalar:
        total = _product(at, left, right)
        total = total if alpha == 1 else total * alpha
        if beta != 0:  # otherwise even a NaN in the bias is ignored
            addend = bias[at.point].to(total.dtype)
            total = total + (addend if beta == 1 else addend * beta)
        return total.to(at.type.dtype)

    tiling = Product.tiling


@composite(aten.mv.default)
def matrix_vector(matrix: torch.Tensor, vector: torch.Tensor) -> torch.Tensor:
    require(matrix.ndim == 2 and vector.ndim == 1)
    return matrix.mm(vector[:, None]).view(matrix.shape[0])


@composite(aten.dot.default)
def inner_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    require(left.ndim == 1)
    return matrix_vector(left[None], right).view(())


@composite(aten.vdot.default)
def conjugate_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return inner_product(left, right)


@composite(aten.addmv.default)
def biased_matrix_vector(bias: torch.Tensor, matrix: torch.Tensor, vector: torch.Tensor, **scales: Any) -> torch.Tensor:
    require(bias.ndim <= 1 and vector.ndim == 1)
    require_accepted(aten.addmv.default, bias, matrix, vector, **scales)
    return torch.addmm(bias.reshape(-1, 1), matrix, vector[:, None], **scales).view(matrix.shape[0])


@composite(aten.addbmm.default)
def summed_products(bias: torch.Tensor, left: torch.Tensor, right: torch.Tensor, **scales: Any) -> torch.Tensor:
    require(left.ndim == right.ndim == 3 and len(left) == len(right) and left.dtype.itemsize > 2)
    return torch.addmm(bias, left.transpose(0, 1).flatten(1), right.flatten(0, 1), **scales)


@composite(aten._int_mm.default)
def integer_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """In float32, which is exact for a short enough K. PyTorch's own kernel is quick only with AVX-512 VNNI."""
    require(left.ndim == right.ndim == 2 and left.dtype == right.dtype == torch.int8 and not host_has(AVX512_VNNI))
    require(type(left.shape[1]) is int and left.shape[1] == right.shape[0] and left.numel() and right.numel())
    parts = zip(left.split(_EXACT_K, 1), right.split(_EXACT_K))
    products: list[torch.Tensor] = [a.float().mm(b.float()).int() for a, b in parts]
    return functools.reduce(torch.add, products)


@composite(aten.linalg_cross.default)
def cross(a: torch.Tensor, b: torch.Tensor, *, dim: int = -1) -> torch.Tensor:
    require(a.ndim == b.ndim and a.dtype == b.dtype and a.dtype in FLOATS[:2] and a.size(dim) == b.size(dim) == 3)
    return (a.roll(-1, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(-1, dim)).contiguous()
