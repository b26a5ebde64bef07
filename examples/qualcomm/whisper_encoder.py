"""OpenAI's pretrained Whisper tiny encoder at its real size, with the log-mel front end on the HTP too.

It downloads openai/whisper-tiny from huggingface.co. The simulator needs some minutes for one run.
docs/models.md has its figures, and the reason for its own rule.
"""

import torch
from transformers import WhisperFeatureExtractor, WhisperModel

import qnn_passes

NAME, RATE = "openai/whisper-tiny", 16_000
MAXIMUM = torch.ops.aten.maximum.default


@qnn_passes.rule(torch.ops.aten.gelu, when=lambda call: not call.quantized and not call.producer(0, [MAXIMUM]))
def unfused_gelu(x, *, approximate="none"):
    """Fused into the layer before, the HTP's GELU is coarse, and Whisper magnifies that. This costs cycles."""
    return torch.nn.functional.gelu(torch.maximum(x, x), approximate=approximate)


class Listener(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = WhisperModel.from_pretrained(NAME).encoder
        self.register_buffer(
            "filters", torch.tensor(WhisperFeatureExtractor.from_pretrained(NAME).mel_filters).float().T
        )
        self.register_buffer("window", torch.hann_window(400))

    def forward(self, samples):
        power = torch.stft(samples, 400, 160, window=self.window, return_complex=True)[..., :-1].abs() ** 2
        mel = (self.filters @ power).clamp(min=1e-10).log10()
        return self.encoder((torch.maximum(mel, mel.max() - 8) + 4) / 4).last_hidden_state


def make_model():
    """The sound is made up: a gliding tone over noise."""
    torch.manual_seed(0)
    time = torch.arange(30 * RATE) / RATE
    samples = 0.1 * torch.sin(2 * torch.pi * (200 + 20 * time) * time) + 0.05 * torch.randn(len(time))
    return Listener().eval(), (samples[None],)


if __name__ == "__main__":
    lowered = qnn_passes.lower(*make_model(), extra_rules=[unfused_gelu])
    print(lowered.report, lowered.verdict, sep="\n\n")
