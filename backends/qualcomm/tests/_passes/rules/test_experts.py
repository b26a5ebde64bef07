"""Mixtures of experts run whole, and the report says what that costs."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import Fn, Together, assert_right_and_whole, assert_same, compiled, export, fired, rewritten, rules_for
from torch import nn, tensor


class Experts(nn.Module):
    """`route` is one way to write the loop over experts."""

    def __init__(self, route):
        super().__init__()
        self.route, self.experts = route, nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(3))

    def forward(self, x, scores):
        weights, chosen = scores.topk(2)
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            self.route(y, x, expert, weights, chosen == number)
        return y


def by_where(y, x, expert, weights, picks):
    slot, row = torch.where(picks.t())
    y.index_add_(0, row, expert(x[None, row].reshape(-1, 8)) * weights[row, slot, None])


def by_mask(y, x, expert, weights, picks):
    mask = picks[:, 0]
    y[mask] = expert(x[mask]) * weights[mask, :1]


def by_nonzero(y, x, expert, weights, picks):
    row, slot = picks.nonzero(as_tuple=True)
    y[row] += expert(x[row]) * weights[row, slot].unsqueeze(-1)


def mixing_rows(y, x, expert, weights, picks):
    row, _ = torch.where(picks)
    y.index_add_(0, row, expert(x[row]).softmax(0))


def test_loops_over_experts_run_densely():
    scores = torch.randperm(18).view(6, 3) / 16
    lowered = assert_right_and_whole(
        [(Experts(routing), (6, 8), scores) for routing in (by_where, by_mask, by_nonzero)]
    )
    assert "every expert computes all rows" in lowered.report.notes[0]


def test_rows_that_meet_are_not_made_dense():
    program = export(Experts(mixing_rows), (6, 8), (6, 3))
    result = rewritten(program)
    assert not result.journal.costs
    assert_same(program, result.program)


def test_grouped_product_with_an_idle_expert():
    layer = Fn(
        lambda x, ends, weight: F.grouped_mm(x.bfloat16(), weight, offs=ends).float(), torch.randn(4, 8, 8).bfloat16()
    )
    assert_right_and_whole([(layer, (16, 8), tensor([3, 3, 9, 16]).int())])


@pytest.mark.sweep
def test_mixtral():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(
        **sizes, num_hidden_layers=1, num_local_experts=4, vocab_size=32, initializer_range=0.3, use_cache=False
    )
    lowered = compiled(transformers.MixtralModel(config).eval(), {"input_ids": torch.randint(32, (2, 5))})
    assert lowered.report.fully_delegated
    assert lowered.verify(locate_fault=False).ok
    assert "layers.0.mlp.experts, all 4 experts compute every routed row" in lowered.report.notes[0]


def test_split_by_counts():
    def experts(x, choice, weights):
        counts = (choice[:, None] == torch.arange(3)).sum(0).tolist()
        rows = x[choice.sort()[1]].split(counts)
        return torch.cat([nn.functional.linear(row, weights[index]) for index, row in enumerate(rows)]).tanh()

    assert_right_and_whole([(Fn(experts, torch.randn(3, 5, 4)), (6, 4), torch.tensor([2, 0, 2, 2, 0, 2]))])


def test_rows_that_are_picked_by_a_mask_and_its_negation():
    def two_kinds(x, is_audio, audio, text):
        x = x.masked_scatter(is_audio.unsqueeze(-1), audio(x[is_audio]))
        x = x.masked_scatter(~is_audio.unsqueeze(-1), text(x[~is_audio]))
        x[~is_audio] += text(x[~is_audio])
        return x

    model = Fn(two_kinds, nn.Linear(4, 4), nn.Linear(4, 4))
    assert_right_and_whole([(model, (2, 3, 4), torch.tensor([[True, False, True], [False, False, True]]))])


@pytest.mark.parametrize("precision", ["fp16", "8a8w"])
def test_tokens_of_many_experts_are_counted_exactly(precision):
    forms = [
        lambda ids: ids.float().histc(64, 0, 63).long(),
        lambda ids: (ids * 2 + 1).float().histc(128, 0, 127).long(),
        lambda ids: torch.bucketize(ids.float(), torch.linspace(0, 63, 65), right=True),
        lambda ids: (ids.clamp(0, 100).float() >= 62.01).long(),
        lambda ids: (ids.clamp(0, 100).float() > 61.99).long(),
    ]
    model = Together([(form, torch.arange(64).repeat(2)) for form in forms])
    lowered = compiled(model, model.inputs, precision=precision)
    assert lowered.report.fully_delegated
    assert all(map(torch.equal, lowered.run(*model.inputs), model(*model.inputs)))


@pytest.mark.parametrize("best", [lambda scores: scores.topk(2)[1], lambda scores: scores.max(1, keepdim=True)[1]])
@pytest.mark.parametrize(("precision", "rule"), [("fp16", "attention_before_router"), ("8a8w", "router_in_16_bits")])
def test_only_a_choice_that_is_used_gets_finer_scores(precision, rule, best):
    def choice(x, router):
        return best(router((x @ x.mT).softmax(-1) @ x).sigmoid())

    x, router = torch.randn(6, 8) * 0.5, nn.Linear(8, 4)
    routed = export(Fn(lambda x, router: x.gather(1, choice(x, router)), router), x)
    result = rewritten(routed, precision)
    assert rule in fired(result)
    assert_same(routed, result.program)
    assert rule not in fired(rewritten(export(Fn(choice, router), x), precision))


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.GELU()])
def test_activation_before_a_router_is_as_fine_as_fp16(activation):
    def block(x, layers, router):
        hidden = layers(x)
        return hidden, hidden.gather(1, router(hidden).topk(2)[1])

    model = Fn(block, nn.Sequential(nn.Linear(64, 128), activation, nn.Linear(128, 64, bias=False)), nn.Linear(64, 4))
    x = torch.randn(32, 64) * 2
    expected = model(x)[0].detach()
    error = compiled(model, x).run(x)[0] - expected
    assert error.norm() < 1e-3 * expected.norm()  # fused, it is 2e-3 or more


def test_what_reaches_a_router_or_weighs_its_experts_is_rounded_once():
    def block(x, router):
        sums, gated = x.abs().cumsum(-1), F.silu(x / 8)
        best, places = router(sums + gated).topk(4)
        return sums, gated, best, best.softmax(-1), x.gather(1, places)

    model, x = Fn(block, nn.Linear(64, 8)), torch.randn(64, 64).half().float()
    sums, gated, best, weights, _ = compiled(model, x).run(x)
    for got, expected in zip((sums, gated), model(x), strict=False):
        assert (got - expected).norm() < 1.3 * (expected.half() - expected).norm()  # the kernels give over twice that
    assert weights.sum(-1).mean() == pytest.approx(1, abs=2e-4)  # the kernel gives 0.999
    expected = best.softmax(-1)
    torch.testing.assert_close(weights, expected, atol=2e-3, rtol=0)
    assert (weights - expected).norm() < 1.5 * (expected.half() - expected).norm()  # with no correction it is 1.8


@pytest.mark.parametrize(
    "best",
    [
        lambda logits: logits.softmax(-1).topk(2)[1],
        lambda logits: logits.argmax(-1, True),
        lambda logits: (logits + torch.linspace(-4e-3, 4e-3, 8)).topk(2)[1],
        lambda logits: torch.add(torch.linspace(-4e-3, 4e-3, 8), logits).argmax(-1, True),
        lambda logits: logits.add(torch.linspace(-2e-3, 2e-3, 8), alpha=-2).argmax(-1, True),
    ],
)
@pytest.mark.parametrize("shape", [(64, 32), (2, 32, 32)])
def test_fp16_router_tells_apart_experts_whose_weights_round_alike(shape, best):
    router, x = nn.Linear(32, 8, bias=False), torch.randn(shape).half().float()
    router.weight.data = torch.randn(32) + torch.randn(8, 32) * 5e-4
    model = Fn(lambda x, router: x.gather(-1, best(router(x))), router)
    assert "exact_choice" in rules_for(model, x)
    results = (compiled(model, x, skip=skip).run(x)[0] for skip in ([], ["exact_choice"]))
    exact, plain = (result.isclose(model(x), rtol=1e-3).all(-1).float().mean() for result in results)
    assert exact > 0.95
    assert plain < 0.8


@pytest.mark.parametrize(("stored_as", "has_two_parts"), [(torch.float32, True), (torch.bfloat16, False)])
def test_layer_before_grouped_experts_keeps_the_digits_of_its_weights(stored_as, has_two_parts):
    def block(x, layer, router, experts):
        hidden = layer(x)
        ends = (router(hidden).argmax(-1, True) <= torch.arange(4)).sum(0).int()
        return hidden, F.grouped_mm(hidden.bfloat16(), experts, offs=ends).float()

    layer, x = nn.Linear(64, 32, bias=False).to(stored_as).float(), torch.randn(32, 64).half().float()
    model = Fn(block, layer, nn.Linear(32, 4).to(stored_as).float(), torch.randn(4, 32, 8).bfloat16())
    assert ("weights_before_router" in fired(rewritten(export(model, x)))) == has_two_parts
    got, expected = compiled(model, x).run(x)[0], layer(x).detach()
    assert (got - expected).norm() < 1.15 * (expected.half() - expected).norm()  # rounded weights give 1.4


def test_8_bit_router_tells_close_experts_apart():
    router = nn.Linear(4, 4)
    router.weight.data, router.bias.data = torch.ones(4, 4), tensor([0.0, 0.006, 0.002, 0.004])
    model = Fn(lambda x, router: x.gather(1, router(x).topk(1)[1]), router)
    x = torch.randn(64, 4)
    torch.testing.assert_close(compiled(model, x, precision="8a8w").run(x)[0], x[:, 1:2], atol=0.03, rtol=0)


def grouped_choice(kept, fill):
    """The best two of 16 experts, from the best of four groups."""

    def choice(x, router, bias):
        scores = router(x).sigmoid() + bias
        groups = scores.view(-1, 4, 4).topk(2)[0].sum(-1)
        mask = torch.zeros_like(groups).scatter(1, groups.topk(kept)[1], 1)
        best = scores.masked_fill(~mask[..., None].expand(-1, 4, 4).reshape(-1, 16).bool(), fill).topk(2)[1]
        return best, x.gather(1, best)

    return choice


@pytest.mark.parametrize(("kept", "fill", "shared"), [(2, -torch.inf, 20), (2, 0.0, 20), (4, 0.0, 20), (2, 0.0, -0.6)])
def test_experts_with_a_large_bias_are_told_apart(kept, fill, shared):
    model = Fn(grouped_choice(kept, fill), nn.Linear(32, 16), torch.randn(16) * 0.02 + shared)
    x = torch.randn(400, 32)
    assert_same(export(model, x), rewritten(export(model, x)).program)
    if shared > 0:  # or the fills tie
        assert (compiled(model, x).run(x)[0] != model(x)[0]).any(1).float().mean() < 0.03


def test_router_that_keeps_all_groups_ranks_its_logits():
    program = export(Fn(grouped_choice(4, -torch.inf), nn.Linear(32, 16), torch.zeros(16)), (9, 32))
    result = rewritten(program)
    assert {"every_group", "rank_logits"} <= fired(result)
    assert_same(program, result.program)


def test_biased_scores_that_are_read_keep_their_bias():
    program = export(Fn(lambda x, bias: (x.sigmoid() + bias).topk(2), torch.randn(8) + 20), (9, 8))
    assert "centre_expert_bias" not in fired(rewritten(program))


@pytest.mark.parametrize("experts", [4, 6])
def test_experts_with_small_scaled_logits_are_told_apart(experts):
    def choose(x, router):
        chosen = (router(x) * 0.02).sigmoid()[:, :4].topk(2)[1]
        return x.gather(1, chosen)

    model, x = Fn(choose, nn.Linear(32, experts)), torch.randn(400, 32).half().float()
    assert ((compiled(model, x).run(x)[0] - model(x)).abs() > 1e-3).any(1).float().mean() < 0.02
