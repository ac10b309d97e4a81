"""The kernels that a bundle may run, and CPU stand-ins for those that only a GPU has.

Each of them only computes: none opens a file, reaches the network or runs code.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch

from trainsan.backends.torch.guard_table import FORWARD

aten = torch.ops.aten

_POINTWISE = """
    abs absolute acos acosh add addcdiv addcmul angle asin asinh atan atan2 atanh ceil clamp
    clamp_max clamp_min complex conj_physical copysign cos cosh deg2rad digamma div erf erfc erfinv
    exp exp2 expm1 float_power floor floor_divide fmax fmin fmod frac frexp heaviside hypot i0
    igamma igammac ldexp lerp lgamma log log10 log1p log2 logaddexp logaddexp2 logit maximum minimum
    mul mvlgamma nan_to_num neg nextafter polar polygamma pow rad2deg reciprocal remainder round
    rsqrt rsub sgn sigmoid sign sin sinc sinh sqrt square sub tan tanh true_divide trunc xlogy
    special_airy_ai special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1
    special_entr special_erfcx special_i0e special_i1 special_i1e special_log_ndtr
    special_modified_bessel_i0 special_modified_bessel_i1 special_modified_bessel_k0
    special_modified_bessel_k1 special_ndtri special_scaled_modified_bessel_k0
    special_scaled_modified_bessel_k1 special_xlog1py special_zeta
    logit_backward sigmoid_backward tanh_backward
"""
_ACTIVATIONS = """
    celu elu elu_backward gelu gelu_backward glu glu_backward hardshrink hardshrink_backward
    hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward
    leaky_relu leaky_relu_backward log_sigmoid_forward log_sigmoid_backward mish mish_backward
    _prelu_kernel _prelu_kernel_backward relu silu silu_backward softplus softplus_backward
    softshrink softshrink_backward threshold threshold_backward native_dropout
    native_dropout_backward _softmax _softmax_backward_data _log_softmax _log_softmax_backward_data
    _safe_softmax _masked_softmax _masked_softmax_backward softmax log_softmax
"""
_REDUCTIONS = """
    amax amin aminmax cummax cummin cumprod cumsum dist logcumsumexp logsumexp max mean median min
    nanmedian nansum norm prod renorm sort std std_mean sum topk trace var var_mean
    linalg_vector_norm _cdist_forward _cdist_backward _euclidean_dist _pdist_forward _pdist_backward
    kthvalue mode segment_reduce
"""
_NORMS = """
    native_batch_norm native_batch_norm_backward _native_batch_norm_legit batch_norm_backward
    _native_batch_norm_legit_no_training _native_batch_norm_legit_functional _batch_norm_with_update
    _batch_norm_no_update native_group_norm native_group_norm_backward native_layer_norm
    native_layer_norm_backward _fused_rms_norm _weight_norm_interface
    _weight_norm_interface_backward batch_norm group_norm instance_norm layer_norm rms_norm
"""
_LAYERS = """
    addbmm addmm _addmm_activation addmv addr baddbmm bmm dot mm mv vdot _trilinear linear matmul
    conv1d conv2d conv3d scaled_dot_product_attention affine_grid_generator
    convolution _convolution convolution_backward col2im unfold_backward
    avg_pool2d avg_pool2d_backward avg_pool3d avg_pool3d_backward _adaptive_avg_pool2d
    _adaptive_avg_pool2d_backward _adaptive_avg_pool3d _adaptive_avg_pool3d_backward
    adaptive_max_pool2d adaptive_max_pool3d max_pool2d_with_indices max_pool3d_with_indices
    grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward
    upsample_linear1d upsample_linear1d_backward upsample_bilinear2d upsample_bilinear2d_backward
    upsample_bicubic2d upsample_bicubic2d_backward upsample_trilinear3d
    upsample_trilinear3d_backward upsample_nearest1d_backward upsample_nearest2d_backward
    upsample_nearest3d_backward embedding_dense_backward _embedding_bag_backward
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_bilinear2d_aa
    _upsample_bicubic2d_aa reflection_pad1d_backward reflection_pad2d_backward
    replication_pad1d_backward replication_pad2d_backward
    mkldnn_rnn_layer mkldnn_rnn_layer_backward _native_multi_head_attention
    _transformer_encoder_layer_fwd _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention_for_cpu_backward _fft_c2c _fft_c2r _fft_r2c
"""
_LOSSES = """
    binary_cross_entropy_backward binary_cross_entropy_with_logits _ctc_loss_backward huber_loss
    huber_loss_backward mse_loss mse_loss_backward multi_margin_loss_backward nll_loss_backward
    nll_loss2d_backward smooth_l1_loss smooth_l1_loss_backward soft_margin_loss
    soft_margin_loss_backward
"""
_LINALG = """
    cholesky cholesky_inverse cholesky_solve linalg_cholesky_ex linalg_cross _linalg_det linalg_eig
    _linalg_eigh linalg_householder_product linalg_inv_ex linalg_lstsq linalg_lu linalg_lu_factor_ex
    linalg_lu_solve linalg_matrix_exp linalg_pinv linalg_qr _linalg_slogdet _linalg_solve_ex
    linalg_solve_triangular _linalg_svd triangular_solve
"""
# Casts, and the ops by which a NaN constant or a NaN in the batch first comes in.
_COPIES = """
    _to_copy cat clone constant_pad_nd copy fill full full_like lift_fresh lift_fresh_copy linspace
    logspace masked_fill masked_scatter new_full scalar_tensor stack tril triu where
    alias detach expand flip im2col masked_select _pack_padded_sequence permute reflection_pad1d
    reflection_pad2d repeat replication_pad1d replication_pad2d roll select slice split
    split_with_sizes squeeze t transpose unbind unfold _unsafe_view unsqueeze view select_backward
    slice_backward diagonal diagonal_backward diag_embed view_as_complex view_as_real
"""
_SAMPLING = """
    cauchy exponential log_normal normal _sample_dirichlet _dirichlet_grad _standard_gamma
    _standard_gamma_grad
"""
_OPTIMIZERS = "_fused_adagrad _fused_adam _fused_adamw _fused_sgd"


def _attention(q: Any, k: Any, v: Any, bias: Any, causal: bool, scale: float | None) -> Any:
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, bias, is_causal=causal, scale=scale, enable_gqa=q.size(1) != k.size(1))


def _flash(q: Any, k: Any, v: Any, *rest: Any, scale: float | None = None) -> Any:
    return _attention(q, k, v, None, any(rest[1:2]), scale)


def _biased(q: Any, k: Any, v: Any, bias: Any, *rest: Any, scale: float | None = None) -> Any:
    return _attention(q, k, v, bias, any(rest[2:3]), scale)


def _attention_backward(bias_at: int | None, causal_at: int) -> Callable[..., Any]:
    def backward(*args: Any, scale: float | None = None) -> Any:
        inputs = [tensor.requires_grad_() for tensor in args[1:4]]
        bias = None if bias_at is None else args[bias_at]
        with torch.enable_grad():
            causal = any(args[causal_at : causal_at + 1])
            output = _attention(inputs[0], inputs[1], inputs[2], bias, causal, scale)
        return torch.autograd.grad(output, inputs, args[0])

    return backward


def _batch_norm_backward(x: Any, gradient: Any, *rest: Any) -> Any:
    return aten.native_batch_norm_backward(gradient, x, *rest[:5], True, rest[5], [True] * 3)


def _softmax(kernel: Any) -> Callable[..., Any]:
    return lambda x, dim, half_to_float: kernel(x.float() if half_to_float else x, dim, False)


def _softmax_backward(kernel: Any) -> Callable[..., Any]:
    return lambda gradient, y, dim, dtype: kernel(gradient, y, dim, y.dtype).to(dtype)


ON_CPU: dict[str, Callable[..., Any]] = {
    "cudnn_batch_norm": aten.native_batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
    "miopen_batch_norm": aten.native_batch_norm,
    "miopen_batch_norm_backward": _batch_norm_backward,
    "_cudnn_ctc_loss": lambda *args: aten._ctc_loss(*args[:5], args[6]),
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_efficient_attention": _biased,
    "_scaled_dot_product_cudnn_attention": _biased,
    "_scaled_dot_product_flash_attention_backward": _attention_backward(None, 11),
    "_scaled_dot_product_efficient_attention_backward": _attention_backward(4, 11),
    "_scaled_dot_product_cudnn_attention_backward": _attention_backward(8, 14),
    # Only a GPU takes half precision in and gives single precision out.
    "_softmax": _softmax(aten._softmax),
    "_log_softmax": _softmax(aten._log_softmax),
    "_softmax_backward_data": _softmax_backward(aten._softmax_backward_data),
    "_log_softmax_backward_data": _softmax_backward(aten._log_softmax_backward_data),
}
_GROUPS = (_POINTWISE, _ACTIVATIONS, _REDUCTIONS, _NORMS, _LAYERS, _LOSSES, _LINALG, _COPIES)
# A name stands for its overloads, and for its in-place and `_foreach_` forms.
ALLOWED = frozenset(
    [*" ".join([*_GROUPS, _SAMPLING, _OPTIMIZERS]).split(), *ON_CPU]
    + [kernel.split(".")[1].removesuffix("_") for kernel in FORWARD]
)


def find(kernel: str) -> Any:
    """The op of a name such as "aten.mul_.Tensor", if it is allowed and this torch has it."""
    if not (parts := re.fullmatch(r"aten\.(\w+)\.(\w+)", kernel)):
        return None
    name, overload = parts.groups()
    if name.removeprefix("_foreach_").removesuffix("_") not in ALLOWED:
        return None
    packet = getattr(aten, name, None)
    return getattr(packet, overload) if packet and overload in packet.overloads() else None
