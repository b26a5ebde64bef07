"""PyTorch's own operator tests (OpInfo; needs `expecttest`), for the operators that inference models use."""

import itertools
import re

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

NN = """adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d
adaptive_max_pool3d avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d interpolate upsample_bilinear
upsample_nearest unfold pad pixel_shuffle pixel_unshuffle channel_shuffle conv1d conv2d conv3d conv_transpose1d
conv_transpose2d conv_transpose3d group_norm instance_norm layer_norm rms_norm batch_norm local_response_norm normalize
cosine_similarity linear bilinear grid_sample scaled_dot_product_attention embedding glu prelu pairwise_distance softmin
relu relu6 leaky_relu elu celu selu silu gelu mish hardswish hardsigmoid hardtanh hardshrink softshrink logsigmoid
softsign softplus tanhshrink threshold one_hot""".split()
TORCH = """softmax log_softmax _upsample_bilinear2d_aa __getitem__ gather index_select index_add index_copy
index_fill index_put scatter scatter_add take take_along_dim masked_fill where select select_scatter slice
slice_scatter narrow unfold roll rot90 flip repeat tile repeat_interleave expand broadcast_to permute
movedim transpose reshape flatten unflatten squeeze unsqueeze cat stack chunk split split_with_sizes
tensor_split unbind tril triu diag diag_embed diagonal diagonal_scatter block_diag meshgrid fft.fftshift
sum mean prod amax amin aminmax max min argmax argmin all any std var var_mean std_mean logsumexp norm
linalg.vector_norm count_nonzero cumsum cumprod cummax cummin sort argsort topk kthvalue median quantile
searchsorted bucketize diff trace renorm dist cdist matmul mm bmm mv dot addmm addmv addbmm baddbmm addr
outer inner einsum tensordot kron cross linalg.vecdot add sub rsub mul div floor_divide fmod remainder pow
__rpow__ __rdiv__ maximum minimum fmax fmin clamp clamp_min clamp_max lerp addcmul addcdiv atan2 hypot
copysign logaddexp xlogy heaviside eq ne lt le gt ge isclose logical_and logical_or logical_xor
logical_not bitwise_and bitwise_or bitwise_xor bitwise_not abs neg sign signbit ceil floor round trunc
frac exp exp2 expm1 log log2 log10 log1p logit sigmoid sqrt rsqrt square reciprocal sin cos asin acos atan
sinh cosh tanh asinh acosh atanh sinc erf erfc deg2rad linspace bool int long stft fft.fft fft.rfft
fft.irfft fft.rfft2 fft.irfft2""".split()
SKIPPED_VARIANTS = {
    "with_dtype",
    "nuc",
    "partial_views",
    "decomposed",
    "triton_optimized",
    "list_of_tensors",
    "unbiased",
    "decimals_neg_3",
    "list_args",
    "complex",
    "without_cudnn",
}
HOLDS_WEIGHTS = re.compile(r"functional\.(conv|.*_norm$|linear|bilinear|prelu)")


class Sample(torch.nn.Module):
    """One OpInfo sample as a module. Tensors that a model would hold as weights become parameters."""

    def __init__(self, info, sample):
        super().__init__()
        leaves, spec = tree_flatten(
            (sample.input, sample.args, sample.kwargs), is_leaf=lambda a: isinstance(a, torch.Size)
        )
        slots = [i for i, a in enumerate(leaves) if isinstance(a, torch.Tensor)]
        held = slots[1:] if HOLDS_WEIGHTS.search(info.name) else slots[:1] if "embedding" in info.name else []
        fed = [i for i in slots if i not in held]
        self.weights = torch.nn.ParameterList(torch.nn.Parameter(leaves[i].half().float(), False) for i in held)
        self.inputs = tuple(leaves[i] for i in fed)
        fn = torch.nn.functional.scaled_dot_product_attention if "attention" in info.name else info.op

        def call(tensors):
            given = dict(zip(fed + held, tensors, strict=True))
            first, args, kwargs = tree_unflatten([given.get(i, a) for i, a in enumerate(leaves)], spec)
            outputs = tree_leaves(fn(first, *args, **kwargs))
            return [torch.view_as_real(o) if o.is_complex() else o for o in outputs if o is not None]

        self.call = call

    def forward(self, *inputs):
        return self.call([*inputs, *self.weights])


def tensors(sample):
    return [a for a in tree_leaves((sample.input, sample.args, sample.kwargs)) if isinstance(a, torch.Tensor)]


def is_inference(info, sample):
    found, options = tensors(sample), sample.kwargs
    return (
        found
        and all(0 < t.numel() <= 50_000 for t in found)
        and (info.name == "linspace" or max(t.numel() for t in found) > 1)
        and not any(options.get(name) for name in ("training", "dropout_p", "max_norm", "sparse", "memory_format"))
        and options.get("dtype") in (None, torch.float32)
        and options.get("num_classes") != -1
        and not (info.name in ("repeat", "tile") and (0 in sample.args[0] or set(sample.args[0]) <= {1}))
        and not (info.name in ("tensor_split", "repeat_interleave") and len(found) > 1)
    )


def seeded(made):
    """As `OpInfo.sample_inputs` gives them, without its slow walk of the stack."""
    made = iter(made)
    while torch.default_generator.manual_seed(1234) and (sample := next(made, None)) is not None:
        yield sample


def samples(info):
    """(index, sample) pairs, highest rank first."""
    torch.manual_seed(0)
    dtype = torch.int64 if "one_hot" in info.name else torch.bool if info.name.startswith("bitwise") else torch.float32
    usable = [
        p
        for p in enumerate(itertools.islice(seeded(info.sample_inputs_func(info, "cpu", dtype, False)), 1500))
        if is_inference(info, p[1])
    ]
    return sorted(usable, key=lambda p: (-max(t.dim() for t in tensors(p[1])), -min(tensors(p[1])[0].numel(), 64)))


def spread(found, count):
    """Up to `count` samples: the one of highest rank, and others at even steps down the list."""
    steps = min(count, len(found))
    return [found[step * len(found) // steps] for step in range(steps)]


def cases(count):
    """{"operator#sample": make}"""
    names, found = {f"nn.functional.{name}" for name in NN} | set(TORCH), {}
    for info in op_db:
        if info.name in names and info.variant_test_name not in SKIPPED_VARIANTS:
            for index, sample in spread(samples(info), count):
                found[f"{info.full_name}#{index}"] = lambda i=info, s=sample: (m := Sample(i, s), m.inputs)
    return found
