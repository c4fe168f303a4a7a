"""The operators that loopfuse promises to compile, by their names in PyTorch's OpInfo."""

_TORCH = """
    H T __getitem__ __rdiv__ __rfloordiv__ __rpow__ _assert_async _assert_scalar _print abs acos
    acosh add addcdiv addcmul addmm addr adjoint alias_copy all allclose amax amin aminmax any
    arange argmax argmin argsort as_strided as_strided_copy as_strided_scatter asin asinh atan atan2
    atanh atleast_1d atleast_2d atleast_3d baddbmm bernoulli bitwise_and bitwise_left_shift
    bitwise_not bitwise_or bitwise_right_shift bitwise_xor block_diag bmm broadcast_shapes
    broadcast_tensors broadcast_to bucketize cat cauchy ceil chunk clamp clamp_max clamp_min clip
    clone column_stack concat conj conj_physical constant_pad_nd contiguous copy_ copysign cos cosh
    count_nonzero cummax cummin cumprod cumsum deg2rad detach detach_copy diag diag_embed diagflat
    diagonal diagonal_copy diagonal_scatter digamma div dot dsplit dstack einsum empty empty_like
    empty_permuted empty_strided eq equal erf erfc erfinv exp exp2 expand expand_as expand_copy
    expm1 exponential eye fill flatten flip fliplr flipud float_power floor floor_divide fmax fmin
    fmod frac frexp full full_like gather gcd ge geometric gt heaviside hsplit hstack hypot i0
    igamma igammac imag index_add index_copy index_fill index_put index_reduce index_select
    is_complex isclose isfinite isin isinf isnan isneginf isposinf isreal istft item lcm le lerp
    lgamma linspace log log10 log1p log2 log_normal log_softmax logaddexp logaddexp2 logcumsumexp
    logical_and logical_not logical_or logical_xor logit logspace logsumexp lt mH mT masked_fill
    matmul max maximum mean meshgrid min minimum mm mode moveaxis movedim mul mv mvlgamma nan_to_num
    nanmean nansum narrow narrow_copy native_group_norm native_layer_norm ne neg new_empty
    new_empty_strided new_full new_ones new_zeros nextafter norm normal ones ones_like outer permute
    permute_copy positive pow prod quantized.embedding_bag_4bit_rowwise_offsets
    quantized.embedding_bag_byte_rowwise_offsets rad2deg rand_like randint randn ravel real
    reciprocal remainder renorm repeat repeat_interleave reshape reshape_as roll rot90 round
    row_stack rsqrt rsub scalar_tensor scatter scatter_add scatter_reduce searchsorted select
    select_copy select_scatter sgn sigmoid sign signbit sin sinc sinh slice slice_copy slice_scatter
    softmax sort split split_copy split_with_sizes split_with_sizes_copy sqrt square squeeze
    squeeze_copy stack std std_mean stft sub sum sum_to_size swapaxes swapdims t t_copy
    take_along_dim tan tanh tensor_split tile to topk trace transpose transpose_copy tril
    tril_indices triu triu_indices true_divide trunc unbind unbind_copy unflatten unfold unfold_copy
    uniform unsafe_chunk unsafe_split unsafe_split_with_sizes unsqueeze unsqueeze_copy var var_mean
    vdot view view_as view_as_complex view_as_complex_copy view_as_real view_as_real_copy view_copy
    vsplit vstack where xlogy zero_ zeros zeros_like
"""
_FUNCTIONAL = """
    adaptive_avg_pool2d alpha_dropout avg_pool2d batch_norm binary_cross_entropy_with_logits celu
    channel_shuffle conv1d conv2d cosine_similarity cross_entropy dropout elu embedding
    embedding_bag gelu glu group_norm hardshrink hardsigmoid hardswish hardtanh hinge_embedding_loss
    huber_loss instance_norm interpolate kl_div l1_loss layer_norm leaky_relu linear logsigmoid
    margin_ranking_loss max_pool2d mish mse_loss nll_loss normalize one_hot pad pairwise_distance
    pdist pixel_shuffle pixel_unshuffle poisson_nll_loss prelu relu relu6 rms_norm
    scaled_dot_product_attention selu silu smooth_l1_loss softmin softplus softshrink tanhshrink
    threshold triplet_margin_loss
"""
PROMISED = {*_TORCH.split(), *(f"nn.functional.{name}" for name in _FUNCTIONAL.split())}

EXCEPTIONS = {
    "repeat_interleave": "with a tensor of counts and no `output_size`",
    "nn.functional.interpolate.inter-area": "OpenCV's resizing, which has no lowering",
}
"""Those that may fall back to ATen in float32. The sweep fails if any other does."""
