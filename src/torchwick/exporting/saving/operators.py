"""The operators that a file may name, and the arguments that it may give them. A name is never taken off the list."""

from __future__ import annotations

import functools
from collections.abc import Container
from typing import Any

import torch

from torchwick.dispatch import checks
from torchwick.dispatch.dynamic_linear import dynamic_linear
from torchwick.dispatch.schema import behaviour
from torchwick.exporting.saving.constants import is_name
from torchwick.exporting.saving.reading import Malformed, Refused, shown
from torchwick.host import torch_private
from torchwick.ir.graph import Graph, Node, Value
from torchwick.ir.symbolic import example_of
from torchwick.ops import primitives
from torchwick.ops.quantized import quantized_product
from torchwick.ops.table import aten
from torchwick.runtime.fitting import with_strides

_NOT_CUSTOM = "aten", "prim", "prims", "c10d", "_c10d_functional", "quantized", "torchwick"
# Each computes on tensors in memory, and nothing else. The in-place form of each is allowed too.
_ATEN = frozenset(
    """
    abs absolute acos acosh add addcdiv addcmul angle arccos arccosh arcsin arcsinh arctan arctan2 arctanh asin asinh
    atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil clamp
    clamp_max clamp_min clip complex conj_physical copysign cos cosh deg2rad digamma div divide eq erf erfc erfinv exp
    exp2 expm1 fix float_power floor floor_divide fmax fmin fmod frac frexp gcd ge greater greater_equal gt heaviside
    hypot i0 isclose isfinite isinf isnan isneginf isposinf isreal lcm ldexp le lerp less less_equal lgamma log log10
    log1p log2 logaddexp logaddexp2 logical_and logical_not logical_or logical_xor logit lt masked_fill maximum minimum
    mul multiply nan_to_num ne neg negative nextafter not_equal polar positive pow rad2deg reciprocal remainder round
    rsqrt rsub sgn sigmoid sign signbit sin sinc sinh sqrt square sub subtract tan tanh true_divide trunc where xlogy
    __and__ __iand__ __or__ __ior__ __xor__ __ixor__ __lshift__ __ilshift__ __rshift__ __irshift__ special_entr
    special_erf special_erfc special_erfcx special_erfinv special_expit special_expm1 special_gammaln special_i0
    special_i0e special_i1 special_i1e special_log1p special_log_ndtr special_logit special_ndtr special_ndtri
    special_sinc special_xlog1py special_xlogy

    celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid log_sigmoid_forward log_softmax
    mish prelu relu relu6 selu silu softmax softplus softshrink threshold _log_softmax _prelu_kernel _safe_softmax
    _softmax elu_backward gelu_backward hardtanh_backward leaky_relu_backward select_backward sigmoid_backward
    silu_backward slice_backward softplus_backward tanh_backward threshold_backward

    all allclose amax amin aminmax any argmax argmin argsort bincount bucketize cdist corrcoef cosine_similarity
    count_nonzero cov cummax cummin cumprod cumsum diff dist equal histc isin kthvalue logcumsumexp logsumexp max mean
    median min mode nanmean nanmedian nansum norm pairwise_distance prod quantile searchsorted sort std std_mean sum
    topk trace unique_consecutive unique_dim var var_mean _cdist_forward _euclidean_dist _unique _unique2
    _local_scalar_dense _is_all_true _is_any_true _assert_async is_same_size

    _int_mm
    addbmm addmm addmv addr baddbmm bilinear bmm cross dot einsum inner inverse kron linear matmul mm mv outer tensordot
    vdot linalg_cholesky linalg_cholesky_ex linalg_cross linalg_det linalg_eigh linalg_inv linalg_inv_ex
    linalg_matrix_exp linalg_matrix_norm linalg_norm linalg_pinv linalg_qr linalg_slogdet linalg_solve
    linalg_solve_triangular linalg_svd linalg_vecdot linalg_vector_norm _linalg_check_errors _linalg_det _linalg_eigh
    _linalg_slogdet _linalg_solve_ex _linalg_svd fft_fft fft_fft2 fft_fftn fft_fftshift fft_ifft fft_ifft2 fft_ifftn
    fft_ifftshift fft_irfft fft_irfft2 fft_irfftn fft_rfft fft_rfft2 fft_rfftn stft _fft_c2c _fft_c2r _fft_r2c

    alias as_strided atleast_1d atleast_2d atleast_3d broadcast_tensors broadcast_to chunk conj contiguous detach
    diagonal expand expand_as flatten imag mH mT moveaxis movedim narrow numpy_T permute ravel real reshape reshape_as
    resolve_conj resolve_neg select slice split split_with_sizes squeeze swapaxes swapdims t tensor_split to
    transpose unbind unflatten unfold unsafe_chunk unsafe_split unsafe_split_with_sizes unsqueeze view view_as
    view_as_complex view_as_real _conj _neg_view _unsafe_view

    argwhere block_diag cat channel_shuffle clone col2im column_stack concat concatenate constant_pad_nd copy diag
    diag_embed diagonal_copy diagonal_scatter dstack embedding embedding_bag fill fill_diagonal flip fliplr flipud
    gather hstack im2col index index_add index_copy index_fill index_put index_reduce index_select lift_fresh_copy
    masked_scatter masked_select meshgrid narrow_copy nonzero nonzero_numpy one_hot pad pixel_shuffle pixel_unshuffle
    reflection_pad1d reflection_pad2d reflection_pad3d repeat repeat_interleave replication_pad1d replication_pad2d
    replication_pad3d roll rot90 scatter scatter_add scatter_reduce select_scatter slice_scatter stack take
    take_along_dim tile tril triu vstack zero _embedding_bag _embedding_bag_forward_only _index_put_impl _to_copy
    _unsafe_index

    arange blackman_window empty empty_like empty_strided eye full full_like hamming_window hann_window linspace
    logspace new_empty new_empty_strided new_full new_ones new_zeros ones ones_like scalar_tensor tril_indices
    triu_indices zeros zeros_like

    alpha_dropout bernoulli cauchy dropout exponential feature_dropout geometric log_normal multinomial native_dropout
    normal poisson rand rand_like randint randint_like randn randn_like random randperm uniform

    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d
    adaptive_max_pool3d affine_grid_generator avg_pool1d avg_pool2d avg_pool3d batch_norm conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d convolution grid_sampler grid_sampler_2d group_norm gru gru_cell
    instance_norm layer_norm lstm lstm_cell max_pool1d max_pool1d_with_indices max_pool2d max_pool2d_with_indices
    max_pool3d max_pool3d_with_indices native_batch_norm native_group_norm native_layer_norm rms_norm rnn_relu
    rnn_relu_cell rnn_tanh rnn_tanh_cell scaled_dot_product_attention upsample_bicubic2d upsample_bilinear2d
    upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d _adaptive_avg_pool2d
    _adaptive_avg_pool3d _scaled_dot_product_flash_attention_for_cpu _upsample_bicubic2d_aa _upsample_bilinear2d_aa
    _upsample_nearest_exact1d _upsample_nearest_exact2d _weight_norm _weight_norm_interface

    binary_cross_entropy binary_cross_entropy_with_logits cross_entropy_loss huber_loss kl_div l1_loss mse_loss nll_loss
    nll_loss_nd nll_loss2d_forward nll_loss_forward smooth_l1_loss soft_margin_loss
    """.split()  # noqa: SIM905
)
# Each with the kinds of its arguments, in the words of PyTorch's schemas.
_OWN: dict[Any, tuple[str, ...]] = {
    primitives.data: ("Tensor",),
    primitives.leaf: ("Tensor",),
    primitives.values: ("Tensor",),
    primitives.window: ("Tensor", "List[int]", "List[int]", "int"),
    primitives.overwrite: ("Tensor", "Tensor", "List[int]", "int"),
    primitives.convert: ("Tensor", "ScalarType"),
    quantized_product: ("Tensor", "Tensor", *["Optional[Tensor]"] * 2, "str", *["List[int]"] * 4),
    dynamic_linear: ("Tensor", "bool", *["Tensor"] * 3, "Optional[Tensor]"),
    with_strides: ("Tensor", "List[int]"),
    checks.stride: ("Tensor", "int"),
    checks.expect_identity: ("Tensor", "Tensor", "bool"),
    checks.expect_contiguous: ("Tensor", "MemoryFormat", "bool"),
    checks.expect_offset: ("Tensor", "int"),
}
_KINDS: dict[str, tuple[type, ...]] = {
    "Tensor": (Value, bool, int, float, complex),
    "number": (Value, bool, int, float, complex),
    "int": (int,),
    "SymInt": (int,),
    "float": (int, float),
    "bool": (bool, int),
    "str": (str,),
    "ScalarType": (torch.dtype,),
    "Layout": (torch.layout,),
    "Device": (torch.device,),
    "MemoryFormat": (torch.memory_format,),
}


Allowed = Container[str] | None  # the qualified names of the `torch.library` ops that may be used
ANY_REGISTERED: Allowed = None


def operator_named(name: str, allowed: Allowed = ()) -> Any:
    found = (_found(name) or _custom(name, allowed)) if len(name) < 100 else None
    if found is None:
        raise Malformed(f"it uses the operator {name[:100]!r}, which is not among those that a file may hold")
    return found


def _custom(name: str, allowed: Allowed) -> Any:
    parts = name.split(".")
    if len(parts) != 3 or not all(map(is_name, parts)) or parts[0] in _NOT_CUSTOM:
        return None
    space, packet, overload = parts
    qualified = f"{space}::{packet}"
    if allowed is not None and qualified not in allowed:
        raise Refused(
            f"it calls the custom operator `{qualified}`", f"If you trust it, pass allow_ops=[{qualified!r}]."
        )
    op = getattr(getattr(getattr(torch.ops, space), packet, None), overload, None)
    if type(op) is not torch_private.OpOverload:
        raise Refused(f"its operator `{qualified}` is not registered", "Import the module that defines it first.")
    return op


@functools.lru_cache(4096)
def _found(name: str) -> Any:
    space, packet, overload = [*name.split(".", 2), "", ""][:3]
    if space != "aten" or not (packet in _ATEN or packet.removesuffix("_") in _ATEN):
        return next((op for op in _OWN if op.name == name), None)
    try:
        overloads = getattr(torch.ops.aten, packet)
        op = getattr(overloads, overload) if overload in overloads.overloads() else None
        is_packed = overload == "data"  # a recurrent layer believes the lengths that it is given
        return op if op is not None and behaviour(op) and not is_packed else None
    except (AttributeError, RuntimeError):  # no such in-place form, or an overload that only TorchScript has
        return None


@functools.cache
def _parameters(op: Any) -> list[tuple[str, str, bool, bool]]:
    """The name, the kind, whether it goes by keyword only, and whether it may be left out."""
    if op in _OWN:
        return [("", kind, False, False) for kind in _OWN[op]]
    return [(a.name, str(a.real_type), a.kwarg_only, a.has_default_value()) for a in torch_private.schema(op).arguments]


def require_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Keywords go into generated code, and C++ would take any integer for a dtype."""
    parameters = _parameters(op)
    matched = 0
    for position, (name, kind, is_keyword, has_default) in enumerate(parameters):
        if position < len(args) and not is_keyword:
            value = args[position]
        elif name in kwargs and is_name(name):
            value = kwargs[name]
        elif has_default:
            continue
        else:
            raise Malformed(f"`{op}` lacks its argument `{name}`")
        matched += 1
        if not _is_of_kind(value, kind):
            raise Malformed(f"`{op}` is given {shown(value)} as `{name}`")
    if matched != len(args) + len(kwargs) or (
        parameters and parameters[0][1] == "Tensor" and _views_a_number(op, args)
    ):
        raise Malformed(f"`{op}` is given arguments that it does not take")


def _views_a_number(op: Any, args: tuple[Any, ...]) -> bool:
    return bool(behaviour(op).is_view or behaviour(op).writes) and not (args and type(args[0]) is Value)


def _is_of_kind(value: Any, kind: str) -> bool:
    if kind in _KINDS:
        return type(example_of(value)) in _KINDS[kind]
    outer, _, inner = kind[:-1].partition("[")
    if outer == "Optional":
        return value is None or _is_of_kind(value, inner)
    if outer == "List" and type(value) in (list, tuple):
        return all(_is_of_kind(part, inner) for part in value)
    return False


# Kernels that expect their caller to have checked the sizes


def _batch_norm_fits(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any) -> bool:
    has_statistics = (mean is None) == (variance is None) and (training or mean is not None)
    given = (part for part in (weight, bias, mean, variance) if part is not None)
    return x.ndim > 1 and has_statistics and all(part.shape == (x.shape[1],) for part in given)


def _keys_fit_values(query: Any, key: Any, value: Any, *rest: Any) -> bool:
    return bool(min(key.ndim, value.ndim) > 1 and key.shape[-2] == value.shape[-2])


def _attention_fits(query: Any, key: Any, value: Any, *rest: Any) -> bool:
    if (
        not query.ndim == key.ndim == value.ndim == 4
        or key.shape != value.shape
        or 0 in (*query.shape[1:], *key.shape[1:])
    ):
        return False
    return bool(query.shape[0] == key.shape[0] and query.shape[1] % key.shape[1] == 0)


def _transform_fits(x: Any, dims: Any, *rest: Any) -> bool:
    return bool(dims and len(set(dims)) == len(dims) and all(0 <= dim < x.ndim for dim in dims))


def _weight_norm_fits(direction: Any, length: Any, dim: int = 0) -> bool:
    return bool(dim in (0, direction.ndim - 1) and length.numel() == direction.shape[dim])


def _recurrence_fits(gates: int, x: Any, state: Any, weights: Any, has_biases: bool, layers: int, *rest: Any) -> bool:
    _, _, is_bidirectional, is_batch_first = rest
    states, ways = state if isinstance(state, list | tuple) else [state, state], 2 if is_bidirectional else 1
    if x.ndim != 3 or [part.ndim for part in states] != [3, 3] or not 0 < layers <= len(weights) or not x.numel():
        return False
    given, kept = (part.shape[2] for part in states)
    projection = [(given, kept)] if given != kept else []
    shapes = [
        shape
        for width in [x.shape[2]] * ways + [given * ways] * (ways * (layers - 1))
        for shape in [(gates * kept, width), (gates * kept, given), *[(gates * kept,)] * 2 * has_biases, *projection]
    ]
    starts = all(part.shape[:2] == (layers * ways, x.shape[0 if is_batch_first else 1]) for part in states)
    is_one_dtype = all(part.dtype == weights[0].dtype for part in (*weights, *states, x)) or torch.is_autocast_enabled(
        "cpu"
    )
    return starts and is_one_dtype and [tuple(weight.shape) for weight in weights] == shapes


_GATES = {aten.lstm: 4, aten.gru: 3, aten.rnn_tanh: 1, aten.rnn_relu: 1}
_PRECONDITIONS: dict[Any, Any] = {
    **{op: functools.partial(_recurrence_fits, gates) for op, gates in _GATES.items()},
    aten.native_batch_norm: _batch_norm_fits,
    aten.scaled_dot_product_attention: _keys_fit_values,
    aten._scaled_dot_product_flash_attention_for_cpu: _attention_fits,
    aten._weight_norm_interface: _weight_norm_fits,
    **dict.fromkeys((aten._fft_c2c, aten._fft_c2r, aten._fft_r2c), _transform_fits),
}


@primitives.PrimitiveOp
def _require_fit(op: Any, *args: Any) -> None:
    if not _PRECONDITIONS[op.overloadpacket](*args):
        raise RuntimeError(f"the sizes of the arguments of `{op}` do not fit each other")


def with_preconditions(graph: Graph) -> Graph:
    nodes = []
    for node in graph.nodes:
        if getattr(node.op, "overloadpacket", None) in _PRECONDITIONS:
            nodes.append(Node(_require_fit, (node.op, *node.args), {}, None, node.grad_enabled))
        nodes.append(node)
    return graph.with_nodes(nodes)
