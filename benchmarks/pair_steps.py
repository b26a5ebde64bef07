"""The operators that `pairs` chains, as templates. Each spelling that the compiler may match by itself has a line."""

import math

LAYERS = """nn.Conv{n}d({c},{o},1)(x) nn.Conv{n}d({c},{o},3,1,1)(x) nn.Conv{n}d({c},{o},3,2,1,bias=False)(x)
nn.Conv{n}d({c},{o},3,1,2,2)(x) nn.Conv{n}d({c},{c},3,{stride},1,groups={c})(x) nn.Conv{n}d({c},{o},3,1,1,groups=2)(x)
nn.ConvTranspose{n}d({c},{o},{spread})(x) nn.Linear({w},{o})(x) x@randn({w},{o}) x@x.mT*0.2 randn({o},{h})@x
F.max_pool{n}d(x,{window}) F.avg_pool{n}d(x,{window}) F.interpolate(x,scale_factor=2.0)
F.interpolate(x,scale_factor={zoom},mode={linear!r},align_corners={flag}) F.group_norm(x,2,randn({c}),randn({c}))
F.layer_norm(x,[{w}],randn({w}),randn({w})) F.rms_norm(x,[{w}],randn({w}),1e-5)""".split()
REDUCTIONS = """x.mean({axis},keepdim={flag}) x.sum({axis},keepdim={flag}) x.amax({axis},keepdim={flag})
x.mean((-2,-1),keepdim=True) x.softmax({axis}) x.log_softmax({axis}) x.cumsum({axis}) x.topk(2,{axis})[0]
x+x.mean({axis},keepdim=True) x*x.amax({axis},keepdim=True) x-x.mean()""".split()
ARITHMETIC = """x+randn({channels}) x+randn({broadcast}) randn({broadcast})+x x*randn({broadcast}) x-randn({broadcast})
randn({broadcast})-x x/(randn({broadcast}).abs()+0.5) torch.maximum(x,randn({broadcast})) x*{number} x+{number}
x/{number} x-{number} {number}-x -x x*x x+x.sin() x/(x.abs()+1) torch.where(x>0.3,x,x*0.5+0.15)
x.masked_fill(randn({broadcast})>0,{number})""".split()
ACTIVATIONS = """x.relu() x.clamp({limits}) F.leaky_relu(x,0.2) nn.PReLU({c})(x) F.hardswish(x) F.gelu(x) F.silu(x) F.elu(x)
x.sigmoid() x.tanh() x.abs() x.abs().sqrt() x.clamp(max=2).exp() (x.abs()+0.5).log() (x*x+1).rsqrt() x**3""".split()
MOVES = """x.permute({order}) x.reshape({low}) x.reshape({three}) x.reshape({four}) x.reshape({five}) x.unsqueeze({axis})
x.narrow({axis},1,3) x[...,::2] x.flip({axis}) torch.cat([x,x.sin()*3],{axis}) torch.cat([randn{shape},x],{axis})
torch.stack([x,-x],{axis}) F.pad(x,{pad}) F.pad(x,{border},'reflect') F.pixel_shuffle(x,2) F.pixel_unshuffle(x,2)
x.repeat_interleave(2,{axis}) x[None].expand(2,*{shape}) x.index_select({axis},tensor([2,0,3,1]))
x.select({axis},-1)""".split()
# `y` is a second input, so that `x` has one reader and another range beside it.
JOINS = """torch.cat([x,y*5],{axis}) torch.cat([y.abs()*9,x],{axis}) torch.stack([y*0.1,x],{axis}) x+y x*y y-x y/(x.abs()+1)
torch.maximum(x,y) torch.where(y>0,x,y) x@y.mT*0.2 y@x.mT*0.2""".split()
RANGES = "x*0.02 x*60 x.abs()+1 -x.abs()-1 x+10 -x.relu()".split()
# What mobile networks are made of. The compiler fuses each of these by chip and precision.
BLOCKS = """nn.Conv{n}d({c},{o},1)(x) nn.Conv{n}d({c},{o},3,{stride},1)(x) nn.Conv{n}d({c},{c},3,{stride},1,groups={c})(x)
nn.Conv{n}d({c},{c},5,{stride},2,groups={c})(x) nn.ConvTranspose{n}d({c},{o},{spread})(x) nn.Linear({w},{o})(x)
F.max_pool{n}d(x,{window}) x+nn.Conv{n}d({c},{c},1)(x) x*x.mean((-2,-1),keepdim=True).sigmoid()
x*randn({channels})+randn({channels})""".split()
GATES = "x x.relu() F.relu6(x) F.hardswish(x) F.hardsigmoid(x) F.silu(x) F.gelu(x) F.leaky_relu(x,0.1)".split()
SETS = {
    "all": LAYERS + REDUCTIONS + ARITHMETIC + ACTIVATIONS + MOVES,
    "layers": LAYERS,
    "arithmetic": ARITHMETIC,
    "activations": ACTIVATIONS,
    "blocks": BLOCKS,
    "gates": GATES,
    "moves": MOVES,
    "joins": JOINS,
    "ranges": RANGES,
}


def first_shape(rng, rank=None):
    pick = rng.choice
    rank = rank or pick((2, 3, 4, 4, 4, 5))
    sides = [pick((1, 4, 4, 6, 8, 12, 14, 16)) for _ in range(rank - 3)]
    shape = pick((1, 1, 2)), pick((4, 8, 16, 32, 32, 64)), *sides, pick((4, 8, 8, 12, 14, 16, 32))
    return shape[-rank:]


def _regrouped(rng, shape, rank):
    """As models reshape: neighbouring axes merge, an axis splits, or one of size 1 comes in."""
    sizes = list(shape)
    for _ in range(rng.randint(0, 1) + max(len(sizes) - rank, 0)):
        if len(sizes) > 1:
            at = rng.randrange(len(sizes) - 1)
            sizes[at : at + 2] = [math.prod(sizes[at : at + 2])]
    while len(sizes) < rank:
        at = rng.randrange(len(sizes))
        factor = rng.choice([count for count in (1, 2, 4, sizes[at]) if sizes[at] % count == 0])
        sizes[at : at + 1] = factor, sizes[at] // factor
    return sizes


def filled(template, rng, shape):
    """The text of one step. It need not be valid: the caller tries it."""
    pick, rank = rng.choice, len(shape)
    n, c = min(max(rank - 2, 1), 3), shape[min(1, rank - 1)]
    ranks = {"low": pick((1, 2, 2)), "three": 3, "four": 4, "five": 5}
    return template.format(
        **{name: _regrouped(rng, shape, wanted) for name, wanted in ranks.items()},
        n=n, c=c, h=shape[max(rank - 2, 0)], w=shape[-1], o=pick((4, 8, 16, 32, 40, 64)), shape=tuple(shape),
        axis=rng.randrange(rank > 2, rank), order=rng.sample(range(rank), rank), flag=pick((True, False)),
        stride=pick((1, 2)), spread=pick(("2,2", "4,2,1", "3,1,1")), window=pick(("2", "3,2,1", "3,1,1")),
        zoom=pick((2.0, 2.0, 0.5)), linear=("linear", "bilinear", "trilinear")[n - 1],
        number=pick((0.25, 3.0, -1.0, -2.5)), limits=pick(("-0.5,0.8", "min=0.3", "max=-0.3", "0,6", "min=-1")),
        channels=",".join(map(str, [c, *[1] * (rank - 2)])),
        broadcast=",".join(str(pick((1, size))) for size in shape[rng.randrange(rank) :]),
        pad=pick(((1, 1, 1, 1), (0, 1, 0, 1), (0, 0, 0, 0, 2, 2), (2, 0))), border=(1, 1) * n,
    )  # fmt: skip
