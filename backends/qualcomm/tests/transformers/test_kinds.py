"""Each kind of model gives its own logits from our cache: in PyTorch, and in the sweep on the simulator."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import IMAGE_TOKEN, KINDS, case, prompt, same_text, tiny

from qnn_passes import QnnPassesError
from qnn_passes.core.language import ENCODE
from qnn_passes.transformers import lower_for_generation
from qnn_passes.transformers.cache_buffers import RowCache
from qnn_passes.transformers.choice import choose_steps
from qnn_passes.transformers.steps import Probe


def steps_of(model, source, max_length=80, chunk=8):
    return choose_steps(model, Probe.of(model, source), source, max_length, chunk)


def rows_of(steps):
    return [module for module in steps.methods["forward"].modules() if isinstance(module, RowCache)]


@pytest.mark.parametrize("kind", KINDS)
def test_steps_in_pytorch(kind):
    """The texts grow, branch and start again, and reach past the ring of a sliding window to the cache's end."""
    model, source, arguments = case(kind, 80)
    name, steps = next(name for name in arguments if name not in source), steps_of(model, source)
    assert bool(rows_of(steps)) == (kind not in ("bloom", "mamba"))
    assert steps.schedule.chunk == (1 if kind == "mamba" else 8)
    text, held = arguments[name][0].tolist(), []
    if source:
        steps.run(ENCODE, source)
    for tokens in (text[:19], text[:20], text[:75], text, [*text[:12], 3, 4], [5, *text[1:45]]):
        *_, got = (steps.run(*call) for call in steps.schedule.calls(tokens, held))
        with torch.no_grad():
            want, held = model(**{name: torch.tensor([tokens])}, **source).logits[:, -1], tokens
        torch.testing.assert_close(got, want, rtol=0, atol=1e-4)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(2, 40), st.integers(1, 9), st.lists(st.integers(1, 25), min_size=1, max_size=6))
def test_any_window_and_chunk(window, chunk, additions):
    model = tiny("gemma3_text", sliding_window=window)
    steps, text, end = steps_of(model, {}, 70, chunk), prompt(1, 70), 0
    with torch.no_grad():
        want = model(text).logits[0]
    for added in additions:
        held, end = text[0, :end].tolist(), min(end + added, 70)
        *_, got = (steps.run(*call) for call in steps.schedule.calls(text[0, :end].tolist(), held))
        torch.testing.assert_close(got[0], want[end - 1], rtol=0, atol=1e-4)


def test_sliding_layer_keeps_only_its_window():
    assert [rows.size for rows in rows_of(steps_of(tiny("gemma3_text"), {}, 1024))] == [32, 1024]


def test_model_that_no_cache_suits_is_refused():
    model = tiny("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out + out.mean(1, keepdim=True))
    with pytest.raises(QnnPassesError, match="does not work with a cache of a fixed size"):
        lower_for_generation(model, 16)


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=[pytest.mark.sweep] * (kind != "lfm2")) for kind in KINDS])
def test_on_the_simulator(kind):
    model, source, arguments = case(kind, 45)
    generator = lower_for_generation(model, 64, prefill_length=8, source=source or None, share_weights=False)
    assert generator.report.fully_delegated
    same_text(generator, model, **arguments, max_new_tokens=4)


@pytest.mark.sweep
def test_prompts_with_and_without_an_image():
    model, source, arguments = case("llava", 12)
    generator = lower_for_generation(model, 16, prefill_length=1, source=source, share_weights=False, verify=False)
    same_text(generator, model, **arguments, max_new_tokens=2, num_beams=2)
    same_text(generator, model, prompt(1, 5), max_new_tokens=2)
    for wrong in ({"input_ids": arguments["input_ids"]}, arguments | {"input_ids": torch.tensor([[3, IMAGE_TOKEN]])}):
        with pytest.raises(QnnPassesError, match="one image of 4 tokens"):
            generator.generate(**wrong)
