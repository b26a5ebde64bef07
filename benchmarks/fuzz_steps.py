"""Random steps for the fuzzer, as text. Each reads `x`, and may read the mask `m`, the position `start` and kept values.

A step need not be valid: the caller tries it.
"""

WIDTHS = (64, 64, 96, 128, 128, 192, 256, 320, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
CHANNELS = (16, 24, 32, 40, 64, 64, 72, 96, 128, 144, 256, 320, 512, 960, 1280)
TOKENS = (1, 4, 7, 8, 16, 16, 17, 32, 49, 50, 64, 77, 128, 197)
SIDES = (1, 4, 7, 7, 8, 14, 16, 28, 32, 56)
ACTIVATIONS = "F.gelu F.silu F.relu F.relu6 F.hardswish F.leaky_relu torch.tanh torch.sigmoid F.mish F.elu".split()
SIZES = (1, 1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 32, 64, 512)
PADDED_SIDES = {
    1: [(40, 200, 512, 1000)],
    2: [(8, 9, 14, 16, 28, 33), (8, 14, 16, 28, 40)],
    3: [(3, 5), (7, 8, 14), (8, 14, 16)],
}
TUNED_SIDES = [(32,), (100,), (128,), (256,), (501,), (1000,), (8, 8), (14, 14), (16, 16), (16, 28), (32, 32)]
TUNED_SIDES += [(2280,), (2, 16, 16), (3, 17, 20), (5, 16, 24), (8, 16, 16)]
UNARY = """x.sin() x.cos() x.tanh() x.sigmoid() x.relu() x.abs() -x x.atan() x.erf() x.asinh() x.pow(2) x.pow(3)
x.square() F.gelu(x) F.silu(x) F.elu(x) F.selu(x) F.mish(x) F.softplus(x) F.hardswish(x) F.hardsigmoid(x)
F.leaky_relu(x) F.relu6(x) x.abs().sqrt() (x.abs()+1).log() (x*x+1).rsqrt() x.clamp(-0.5,0.8)
x.clamp(max=2).exp() x*0.01 x*3+1 1-x x/7 x+0.0 x*x.sigmoid() x+x x.contiguous()
torch.where(x>0.3,x,x*0.5+0.15) x.sum() x.amax()-x x.flatten()""".split()


def _pad(shape, amounts, mode, fill=""):
    """PyTorch accepts a circular pad that wraps more than its crop leaves, and returns memory that it has not written."""
    sides = zip(reversed(shape), amounts[::2], amounts[1::2], strict=False)
    is_undefined = mode == "circular" and any(max(pair) > size + min(*pair, 0) for size, *pair in sides)
    return "x" if is_undefined else f"F.pad(x, {tuple(amounts)}, {mode!r}{fill})"


def operator_step(rng, shape):
    """Text for an operator on a tensor of this shape. It need not be valid: the caller tries it."""
    rank, pick, number = len(shape), rng.choice, rng.randint
    if rank == 0 or rng.random() < 0.25:
        return pick(UNARY)
    axis, n = rng.randrange(-rank, rank), min(max(rank - 2, 1), 3)
    size, channels, keep = shape[axis], shape[min(1, rank - 1)], pick((True, False))
    groups, factor = (
        pick([g for g in (1, 1, 2, channels) if channels % g == 0]),
        pick([f for f in range(1, size + 1) if size % f == 0]),
    )
    other = tuple(pick((1, size)) for size in shape[number(0, rank - 1) :])

    def per_axis(low, high):
        return tuple(number(low, high) for _ in range(n)) if rng.random() < 0.5 else number(low, high)

    def conv():
        return f"{channels}, {groups * number(1, 4)}, {per_axis(1, 5)}, {pick((1, per_axis(1, 3)))}, {per_axis(0, 3)}, groups={groups}, dilation={pick((1, 1, 2, 3))}, bias={keep}"

    linear = ("linear", "bilinear", "trilinear")[n - 1]
    text = pick([
        f"nn.Conv{n}d({conv()})",
        f"nn.Conv{n}d({conv()})",
        f"nn.Conv{n}d({conv()}, padding_mode={pick(('reflect', 'replicate', 'circular'))!r})",
        f"nn.ConvTranspose{n}d({conv()}, output_padding={number(0, 1)})",
        f"nn.Linear({shape[-1]}, {pick(SIZES)}, bias={keep})",
        f"(lambda f: f(f(x).tanh()))({pick((f'nn.Linear({shape[-1]}, {shape[-1]})', f'nn.Conv{n}d({channels}, {channels}, 1)'))})",
        f"nn.Sequential(nn.ZeroPad{n}d({tuple(number(0, 2) for _ in range(2 * n))}), nn.Conv{n}d({conv()}))",
        f"nn.{pick(('Max', 'Avg'))}Pool{n}d({per_axis(1, 4)}, {per_axis(1, 3)}, {per_axis(0, 1)}, ceil_mode={keep})",
        f"nn.AvgPool{n}d({per_axis(2, 4)}, {per_axis(1, 3)}, {per_axis(0, 1)}, count_include_pad={keep})",
        f"nn.Adaptive{pick(('Max', 'Avg'))}Pool{n}d({per_axis(1, 6)})",
        f"F.interpolate(x, {pick((f'size={per_axis(1, 12)}', f'scale_factor={pick((0.5, 1.5, 2.0, 3.0))}'))}, mode={pick(('nearest', 'nearest-exact', linear, 'bicubic'))!r})",
        f"F.interpolate(x, size={per_axis(1, 12)}, mode={linear!r}, align_corners=True)",
        _pad(shape, [number(-1, 3) for _ in range(2 * number(1, n))], pick(("constant", "reflect", "replicate", "circular"))),
        f"F.pad(x, {tuple(number(0, 2) for _ in range(2 * number(1, rank)))}, value={pick((0.0, 1.5))})",
        pick((f"nn.GroupNorm({groups}, {channels}, affine={keep})", f"nn.InstanceNorm{n}d({channels}, affine={keep})", f"nn.BatchNorm{n}d({channels})")),
        pick((f"nn.LayerNorm({shape[-number(1, 2):]})", f"nn.RMSNorm({shape[-1]}, 1e-5)", f"F.normalize(x, dim={axis})", f"nn.PReLU({channels})")),
        f"x.{pick(('sum', 'mean', 'amax', 'amin', 'std', 'logsumexp'))}({axis}, keepdim={keep})",
        f"x {pick('-+*')} x.{pick(('mean', 'amax', 'amin'))}({axis}, keepdim=True)",
        f"x.{pick(('softmax', 'log_softmax', 'cumsum', 'flip'))}({axis})",
        f"x.permute({rng.sample(range(rank), rank)})",
        pick((f"x.reshape({rng.sample(shape, rank)})", f"x.reshape(-1, {size})", f"x.reshape({shape[0]}, {factor}, -1)")),
        f"x.transpose({axis}, {rng.randrange(rank)})",
        pick((f"x.unflatten({axis}, ({factor}, -1))", f"x.unsqueeze({axis})", f"x.flatten({axis})", f"x.flatten(0, {axis})")),
        pick((f"x.narrow({axis}, {number(0, size - 1)}, {number(1, size)})", f"x.select({axis}, {number(0, size - 1)})", "x[..., ::2]", "x[:, 1:]")),
        pick((f"torch.cat([x, x.tanh()], {axis})", f"torch.stack([x, -x], {axis})", f"torch.mul(*x.chunk(2, {axis}))")),
        pick((f"x.roll({number(-3, 3)}, {axis})", f"x.repeat_interleave(2, {axis})", f"x.repeat({[number(1, 2) for _ in shape]})", "x.tril()")),
        f"torch.{pick(('add', 'sub', 'mul', 'maximum', 'minimum'))}(x, randn{other})" if other else "x",
        pick(("x @ x.transpose(-1, -2)", f"x @ randn({shape[-1]}, {pick(SIZES)})", "F.pixel_shuffle(x, 2)", "F.pixel_unshuffle(x, 2)")),
        pick((f"x.sort({axis})[0]", f"x.topk({number(1, size)}, {axis})[0]", f"x.index_select({axis}, torch.tensor({[rng.randrange(size) for _ in range(3)]}))")),
    ])  # fmt: skip
    return f"{text}(x)" if text.startswith("nn.") else text


def _norm(rng, width):
    scale = f"(randn({width}) * 0.2 + 1)"
    return rng.choice([
        f"F.layer_norm(x, [{width}], {scale}, randn({width}))",
        f"F.layer_norm(x, [{width}])",
        f"F.rms_norm(x, [{width}], {scale}, 1e-6)",
        f"{scale} * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))",
        f"(x - x.mean(-1, keepdim=True)) / (x.var(-1, unbiased=False, keepdim=True) + 1e-5).sqrt() * {scale}",
        "F.normalize(x, dim=-1)",
    ])  # fmt: skip


def _attention(rng, batch, tokens, width):
    pick = rng.choice
    head = pick([size for size in (16, 32, 48, 64, 80, 128) if width % size == 0] or [width])
    heads, inner = pick((1, 2, 4, 6, 8)), pick(("{}", "{}", "rope", "norm"))
    shared = pick([count for count in (1, 2, heads) if heads % count == 0])

    def project(count, treated):
        text = f"nn.Linear({width}, {count * head})(x).view({batch}, {tokens}, {count}, {head})"
        text = f"F.rms_norm({text}, [{head}], eps=1e-6)" if treated and inner == "norm" else text
        text += ".transpose(1, 2)"
        if treated and inner == "rope":
            rotated = f"torch.cat([-t[..., {head // 2}:], t[..., :{head // 2}]], -1)"
            text = f"(lambda t, a: t * a.cos() + {rotated} * a.sin())({text}, randn({tokens}, {head}))"
        return text if count == heads else f"({text}).repeat_interleave({heads // count}, 1)"

    core = pick([
        "F.scaled_dot_product_attention(q, k, v)",
        "F.scaled_dot_product_attention(q, k, v, is_causal=True)",
        "F.scaled_dot_product_attention(q, k, v, m[:, None, None].bool())",
        f"(q @ k.mT / {head ** 0.5:.3f} + randn({heads}, {tokens}, {tokens})).softmax(-1) @ v",
        f"(q @ k.mT * {head ** -0.5:.3f}).masked_fill(m[:, None, None] == 0, -torch.inf).softmax(-1) @ v",
        "q.relu() @ (k.relu().mT @ v) * 0.05",
    ])  # fmt: skip
    joined = f"(lambda q, k, v: {core})({project(heads, True)}, {project(shared, True)}, {project(shared, False)})"
    return f"nn.Linear({heads * head}, {width})({joined}.transpose(1, 2).flatten(2))"


def _rotary_at_position(rng, batch, tokens, width):
    """As in a language model with a cache, whose CPU reads the angles from the input `start` on."""
    head, heads = rng.choice((64, 64, 128)), rng.choice((1, 2, 3, 8))
    angles = f"torch.ops.qnn_passes.read_run(randn({max(TOKENS) + tokens}, {2 * head}), start, {tokens})"
    queries = f"nn.Linear({width}, {heads * head})(x).view({batch}, {tokens}, {heads}, {head}).transpose(1, 2)"
    rotated = f"torch.cat([-t[..., {head // 2}:], t[..., :{head // 2}]], -1)"
    turned = f"(lambda t, cos, sin: t * cos + {rotated} * sin)({queries}, *{angles}[None, None].chunk(2, 3))"
    return f"({turned} @ randn({heads}, {head}, 32)).transpose(1, 2).flatten(2) * 0.1"


def token_step(rng, shape):
    """A block of a transformer, on (batch, tokens, width)."""
    (batch, tokens, width), pick = shape, rng.choice
    other, act, side = pick(WIDTHS), pick(ACTIVATIONS), int(tokens**0.5)
    return pick([
        _norm(rng, width),
        _norm(rng, width),
        _attention(rng, batch, tokens, width),
        _attention(rng, batch, tokens, width),
        _rotary_at_position(rng, batch, tokens, width),
        f"nn.Linear({width}, {other}, bias={pick((True, False))})(x)",
        f"nn.Linear({other}, {width})({act}(nn.Linear({width}, {other})(x)))",
        f"(lambda a, b: {pick((f'{act}(a) * b', f'a * {act}(b)'))})(*nn.Linear({width}, {2 * other})(x).chunk(2, -1))",
        f"x {pick('+*-')} randn{pick(((1, tokens, width), (tokens, width), (width,), (batch, 1, width), (tokens, 1)))}",
        f"(lambda c: x * (1 + c[:, None, :{width}]) + c[:, None, {width}:])(nn.Linear({width}, {2 * width})(x.mean(1)))",
        pick(("x * m[..., None]", "x.masked_fill(m[..., None] == 0, 0)")),
        pick((f"torch.cat([randn(1, 1, {width}).expand({batch}, -1, -1), x], 1)", "x[:, 1:]", "x[:, :1]", "x[:, -1]", "x.mean(1)")),
        f"nn.Conv1d({width}, {width}, {pick((3, 4, 7, 15, 31))}, padding={pick((1, 3, 15))}, groups={width})(x.mT).mT",
        f"nn.Conv1d({width}, {pick(CHANNELS)}, {pick((1, 3, 5))}, {pick((1, 2))}, {pick((0, 1, 2))})(x.mT).mT",
        f"x.mT.reshape({batch}, {width}, {side}, -1)",
        f"{act}(x)",
    ])  # fmt: skip


def image_step(rng, shape):
    """A block of a convolutional network, on (batch, channels, height, width)."""
    (batch, channels, height, width), pick = shape, rng.choice
    other, act, kernel, stride = pick(CHANNELS), pick(ACTIVATIONS), pick((1, 3, 3, 5, 7)), pick((1, 1, 2))
    groups, squeezed = pick([count for count in (1, 2, 4, 8, 32) if channels % count == 0]), max(channels // 4, 1)
    statistics = f"randn({channels}), randn({channels}).abs() + 0.5, randn({channels}), randn({channels})"
    return pick([
        f"{act}(nn.Conv2d({channels}, {other}, {pick((1, 1, 3))}, {stride}, {pick((0, 1))})(x))",
        f"nn.Conv2d({channels}, {other}, 1)(x)",
        f"nn.Conv2d({channels}, {channels}, 3, {stride}, 1, groups={groups})(x)",
        f"{act}(nn.Conv2d({channels}, {channels}, {kernel}, {stride}, {kernel // 2}, groups={channels})(x))",
        f"nn.Conv2d({channels}, {channels}, {pick(((1, 11), (11, 1), 3, 9))}, padding='same', dilation={pick((1, 2))}, groups={channels})(x)",
        f"nn.Conv2d({channels}, {channels}, {kernel}, 2, groups={channels})(F.pad(x, {(kernel // 2, kernel // 2 + 1) * 2}))",
        f"x * {pick(('torch.sigmoid', 'F.hardsigmoid'))}(nn.Conv2d({squeezed}, {channels}, 1)({act}(nn.Conv2d({channels}, {squeezed}, 1)(x.mean((2, 3), keepdim=True)))))",
        f"F.batch_norm(x, {statistics})",
        f"{act}(F.group_norm(x, {groups}, randn({channels}), randn({channels})))",
        f"(lambda x: {_norm(rng, channels)})(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)",
        "(lambda c: c / (c.pow(2).mean(1, keepdim=True) + 1e-6).sqrt())(x - x.mean(1, keepdim=True))",
        "F.max_pool2d(x + 40, 3, 1, 1) - 40",
        "(lambda g: x * g / (g.mean(1, keepdim=True) + 1e-6))(x.norm(dim=(2, 3), keepdim=True))",
        f"nn.Linear({channels}, {other})(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)",
        f"x {pick('+*')} randn{pick(((channels, 1, 1), (1, channels, height, width), (batch, channels, 1, 1), (height, width)))}",
        pick(("F.max_pool2d(x, 3, 2, 1)", "F.avg_pool2d(x, 2)", "F.avg_pool2d(x, 3, 1, 1, count_include_pad=False) - x", "F.adaptive_avg_pool2d(x, 1)")),
        pick((f"F.interpolate(x, scale_factor=2.0, mode={pick(('nearest', 'bilinear'))!r})", f"nn.ConvTranspose2d({channels}, {other}, {pick(('2, 2', '4, 2, 1'))})(x)", "F.pixel_shuffle(x, 2)")),
        pick(("F.channel_shuffle(x, 2)", "x.chunk(2, 1)[1]", f"torch.cat([x[:, :{squeezed}], {act}(x[:, {squeezed}:])], 1)", "x.roll((-3, -3), (2, 3))")),
        pick(("x.flatten(2).mT", f"x.view({batch}, {channels}, 2, {height // 2}, 2, -1).permute(0, 2, 4, 3, 5, 1).reshape({4 * batch}, -1, {channels})")),
    ])  # fmt: skip


def joining_step(rng, shape, kept):
    """Meets an earlier value: a residual, a gate, a skip connection or a broadcast."""
    name, pick = rng.choice(kept), rng.choice
    axis = rng.randrange(len(shape))
    return pick([
        f"x + {name}",
        f"{name} + x * randn({shape[-1]})",
        f"x {pick('-*')} {name}",
        f"x * {name}.sigmoid()",
        f"torch.cat([{name}, x], {pick((1, -1, axis))})",
        f"x {pick('+*')} {name}.mean({axis}, keepdim=True)",
        f"x + {name}[:1]",
        f"x @ {name}.mT * {shape[-1] ** -0.5:.3f}",
    ])  # fmt: skip


def pad_step(rng, shape):
    """Any mode, with even, one-sided, uneven or negative amounts. A constant pad may reach the channels."""
    pick = rng.choice
    mode, style = pick(("reflect", "replicate", "circular", "constant", "constant")), rng.randrange(5)
    amounts = []
    for _ in range(rng.randint(1, len(shape) - 1) if mode == "constant" else len(shape) - 2):
        a, b = (0, 0) if rng.random() < 0.15 else (rng.randint(0, 3), rng.randint(0, 3))
        amounts += ((a, a), (0, b), (a, 0), (a, b), (a - 1, b - pick((0, 1))))[style]
    return _pad(shape, amounts, mode, pick(("", ", 1.5", ", -2.0")) * (mode == "constant"))


def window_step(rng, shape):
    """What reads a pad: a convolution or a pool, and now and then something between the two."""
    pick, n, channels = rng.choice, len(shape) - 2, shape[1]
    window = f"{pick((1, 2, 3, 3, 3, 4, 5, 7)[: 5 if n == 3 else 8])}, {pick((1, 1, 2))}, {pick((0, 0, 1))}"
    return pick([
        *[f"nn.Conv{n}d({channels}, {pick((3, 8, 16, 32))}, {window}, {pick((1, 1, 1, 2))})(x)"] * 5,
        *[f"nn.Conv{n}d({channels}, {channels}, {window}, {pick((1, 1, 1, 2))}, {channels})(x)"] * 2,
        *[f"nn.{kind}Pool{n}d({pick((2, 3))}, {pick((1, 2))}, {pick((0, 0, 1))})(x)" for kind in ("Max", "Avg")],
        pick((f"x.permute({[0, *rng.sample(range(1, n + 2), n + 1)]})", "x.relu()", f"x + randn{(channels, *[1] * n)}", "x[..., 1:]")),
        f"nn.ConvTranspose{n}d({channels}, {pick((3, 8))}, {pick((2, 3))}, {pick((1, 2))}, {pick((0, 1))})(x)",
    ])  # fmt: skip


def _function(rng, channels, rank):
    """Most are unknown to stock's layout pass."""
    gain = f"(randn{(channels, *[1] * (rank - 2))}.sigmoid() + 0.5)"
    return rng.choice([
        *[f"(lambda x, a: x + (a * x).sin() ** 2 / a)({{}}, {gain})"] * 2,
        "(lambda x: x * (x * x + 1).rsqrt())({})",
        *[f"{name}({{}})" for name in (rng.choice(ACTIVATIONS), "F.gelu", "F.leaky_relu", "torch.tanh", "torch.cos")],
    ])  # fmt: skip


def signal_step(rng, shape):
    """A layer of an audio codec or a vocoder, on (batch, channels, steps)."""
    (_, channels, _), pick = shape, rng.choice
    other, kernel, dilation, stride = pick((1, 8, 16, 32, 48, 64, 160)), pick((3, 7, 11)), pick((1, 3, 5, 9)), pick((2, 2, 3, 4, 5, 8))  # fmt: skip
    act, same = _function(rng, channels, 3), f"{kernel}, 1, {kernel // 2 * dilation}, {dilation}"
    dilated = f"nn.Conv1d({channels}, {channels}, {same})({act.format('x')})"
    return pick([
        _function(rng, other, 3).format(f"nn.Conv1d({channels}, {other}, {same})(x)"),
        act.format(f"nn.Conv1d({channels}, {channels}, {same}, {channels})(x)"),
        f"x + nn.Conv1d({channels}, {channels}, 1)({act.format(dilated)})",
        f"nn.Conv1d(64, {pick((8, 48, 64))}, {pick((32, 41, 64, 128))}, 1, {pick((64, 'same'))!r}, 1, {pick((1, 2, 4))})(nn.Conv1d({channels}, 64, 1)(x[..., :{pick((49, 74, 256))}]))",
        f"nn.Conv1d({channels}, {other}, {2 * stride}, {stride}, {-(-stride // 2)})({act.format('x')})",
        *[_function(rng, other, 3).format(f"nn.ConvTranspose1d({channels}, {other}, {pick((stride, 2 * stride, 2 * stride + 1))}, {stride}, {pick((0, stride // 2))}, {pick((0, 0, 1))})(x)")] * 2,
    ])  # fmt: skip


def volume_step(rng, shape):
    """A layer of a small network on (batch, channels, depth, height, width)."""
    channels, pick = shape[1], rng.choice
    other, mode = pick((1, 4, 8, 12, 16, 32)), pick(("zeros", "zeros", "replicate", "reflect", "circular"))
    norm = pick(("nn.GroupNorm(4, {})", "nn.InstanceNorm3d({}, affine=True)", "nn.BatchNorm3d({})", "nn.PReLU({})"))
    read = pick(("x", f"{pick(ACTIVATIONS)}({norm.format(channels)}(x))", f"{pick(ACTIVATIONS)}(x)"))
    same = f"nn.Conv3d({channels}, {channels}, 3, 1, 1, padding_mode={mode!r})({read})"
    return pick([
        same, f"x + {same}", f"torch.cat([x, {same}], 1)",
        f"nn.Conv3d({channels}, {other}, {pick((1, 3, (3, 1, 1), (1, 3, 3)))}, {pick((1, 1, 2, (2, 1, 1)))}, {pick((0, 1))})({read})",
        f"nn.Conv3d({channels}, {other}, 3)(F.pad({read}, (1, 1, 1, 1, 2, 0), {pick(('constant', 'replicate'))!r}))",
    ])  # fmt: skip


def _fused_qkv(tokens, batch, length, heads):
    return f"nn.Linear(64, {96 * heads})({tokens}).view({batch}, {length}, 3, {heads}, 32).permute(2, 0, 3, 1, 4)"


def tuned_image_step(rng, shape):
    """What a tuning rule rewrites, on (batch, channels, height, width)."""
    (batch, channels, height, width), pick = shape, rng.choice
    other, heads, groups = pick(CHANNELS), pick((1, 1, 2, 4)), pick((2, 2, 3, 4))
    conv = f"nn.Conv2d({channels}, {other}, {pick((1, 3))}, {pick((1, 1, 2))}, {pick((0, 1))})"
    upsampling = f"nn.ConvTranspose2d({channels}, {other}, {pick((2, 3, 4))}, 2)"
    gate = f"nn.Conv2d({channels}, {other}, 1)(x.mean((2, 3), True)).sigmoid()"
    tokens = f"nn.Conv2d({channels}, 64, 1)(x).flatten(2).mT"
    fused = _fused_qkv(tokens, batch, -1, heads)
    keys = f"nn.Linear(64, {32 * heads})(t[:, ::{pick((1, 7, 16))}])"
    split = (
        f"(y.view({batch}, -1, {heads}, 32).transpose(1, 2) for y in (nn.Linear(64, {32 * heads})(t), {keys}, {keys}))"
    )
    reduced = f"(lambda t: F.scaled_dot_product_attention(*{split}))(F.layer_norm({tokens}, [64]))"
    rows = f"nn.Conv2d({channels}, 64, 1)(x).permute(0, 2, 3, 1).flatten(0, 1)"
    windows = _fused_qkv(rows, -1, width, heads)
    scaled = pick(("(q @ k.mT * 0.18)", "(q @ k.mT / 6)", f"(q @ k.mT / 6 + randn({heads}, {width}, {width}))"))
    mask = f"(randn({height}, 1, {width}, {width}) > 1) * {pick((-100.0, -3.0, -1e4))} * (1 - torch.eye({width}))"
    biased = f"({pick(('q @ k.mT / 6', 'F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT * 4'))} + randn({heads}, {width}, {width}))"
    shifted = f"({biased}.unflatten(0, ({batch}, -1)) + {mask}).flatten(0, 1)"
    unmasked = f"F.scaled_dot_product_attention(*{fused}.unbind(), torch.ones({height * width}, {height * width}, dtype=torch.bool))"
    qkv = _fused_qkv("F.layer_norm(t, [64])", batch, -1, heads)
    attended = f"F.scaled_dot_product_attention(*{qkv}, is_causal={pick((False, True))}).transpose(1, 2).flatten(2)"
    block = (
        f"(lambda t: t + nn.Linear(64, 64)(F.gelu(nn.Linear(64, 64)(t))))(t + nn.Linear({32 * heads}, 64)({attended}))"
    )
    extra = pick((1, 2, 5, 33))
    with_class = f"torch.cat([randn({batch}, {extra}, 64), {tokens}], 1) + randn({height * width + extra}, 64)"
    split_by = pick((1, channels))
    image = f".reshape({batch}, -1, {height}, {width})"
    wide = min(2**18 // (batch * height * width) + pick((1, 32)), 2048)
    return pick([
        f"x + nn.Conv2d({wide}, {channels}, 1)(F.silu(nn.Conv2d({channels}, {wide}, {pick((1, 3))}, 1, 'same')(x))) * {pick((0.3, 1, 3))}",
        *[_function(rng, other, 4).format(f"{conv}(x)")] * 2,
        f"x + {_function(rng, channels, 4).format('x')}",
        f"x + randn({channels}, {height}, {width}) + randn({channels}, {height}, {width})",
        _function(rng, 256, 4).format(f"nn.Conv2d({channels}, 256, 3, 2, 1)(x)"),
        f"(lambda y: {pick(('{0} * y', 'y + {0}', '{0} + y')).format(gate)})({pick((conv, upsampling))}(x))",
        f"nn.Conv2d({channels}, {other}, {pick(('7, 4, 3', '7, 4, 2', '11, 4, 2'))})(x)",
        f"nn.Conv2d({other}, {pick(CHANNELS)}, 1)(F.channel_shuffle({conv}(x).relu(), {groups}))",
        f"F.channel_shuffle(torch.cat([x, nn.Conv2d({channels}, {channels}, 1)(x)], 1), 2).chunk(2, 1)[{pick((0, 1))}]",
        f"F.scaled_dot_product_attention(*{fused}.unbind()).mT{image}",
        f"nn.Conv2d({channels}, {channels}, {pick((1, 3))}, padding={pick((0, 1))}, groups={split_by})(x) {pick('+-')} nn.BatchNorm2d({channels})(x) + nn.Conv2d({channels}, {channels}, 3, 1, 1, groups={split_by})(x)",
        f"{reduced}.transpose(1, 2).flatten(2).mT{image}",
        *(f"(lambda q, k, v: {scores}.softmax(-1) @ v)(*{windows}).transpose(1, 2).reshape({batch}, {height}, {width}, -1).permute(0, 3, 1, 2)" for scores in (scaled, shifted)),
        f"{unmasked}.mT{image}",
        *[f"(lambda t: {block})({with_class})[:, {extra}:].mT{image}"] * 2,
        f"x + nn.Linear({channels}, {channels})(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2) * (randn({channels}, 1, 1).abs() + 0.1)",
        f"{pick(('nn.RMSNorm(64, 1e-5)({})', 'F.normalize({}.unflatten(2, (2, 32)), dim=-1).flatten(2)')).format(tokens)}.mT{image}",
        f"(lambda t: torch.{pick(('maximum', 'minimum'))}(t, nn.Linear(64, 64)(t)))({tokens}).mT{image}",
        f"nn.Conv2d({other}, {pick(CHANNELS)}, {pick((1, 3))}, padding=1)(F.silu({conv}(x)))",
        f"nn.Linear(64, 32)((lambda y: {pick(('y - y.mean(2, True)', 'y + y.roll(1, 2)', 'y * y.flip(2)'))})(nn.Linear(64, 64)({tokens}).mT).mT).mT{image}",
        f"{_function(rng, 1, 2).format(tokens)}.mT{image}",
        f"(lambda t: {pick(('t.softmax(2) * 8', 't.softmax(1) * 8', 't + F.layer_norm(t, [64])', 't @ t[:1, :64].mT / 8', 'torch.cat([t, t.tanh()], 2)'))})({tokens}).mT{image}",
        f"nn.Conv2d({channels}, {other}, {pick(('3, 2, 1', '7, 2, 3', '4, 4', '3, 1, 1'))})((x - randn({channels}, 1, 1)) / (randn({channels}, 1, 1).abs() + 0.2))",
    ])  # fmt: skip
