"""Embeds a padded batch of sentences with all-MiniLM-L6-v2 on the HTP, and shows their similarities beside PyTorch's.

It downloads sentence-transformers/all-MiniLM-L6-v2 from huggingface.co, and runs on Qualcomm's simulator.
"""

import sys

import torch
from transformers import AutoModel, AutoTokenizer

import qnn_passes

NAME, LENGTH = "sentence-transformers/all-MiniLM-L6-v2", 32
SENTENCES = [
    "How long does the battery last?",
    "A full charge gets the phone through about two days.",
    "The screen cracked when I dropped it on the stairs.",
    "Can a broken display be replaced?",
]


class Embedder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(NAME)

    def forward(self, attention_mask, **others):
        tokens = self.encoder(attention_mask=attention_mask, **others).last_hidden_state
        mean = (tokens * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)
        return torch.nn.functional.normalize(mean, dim=-1)


def make_model():
    batch = AutoTokenizer.from_pretrained(NAME)(
        SENTENCES, padding="max_length", max_length=LENGTH, truncation=True, return_tensors="pt"
    )
    return Embedder().eval(), batch


if __name__ == "__main__":
    model, batch = make_model()
    lowered = qnn_passes.lower(model, batch)
    print(lowered.report, flush=True)
    on_htp = lowered(**batch)
    with torch.no_grad():
        in_pytorch = model(**batch)
    print("\nCosine similarity\n    HTP  PyTorch")
    for first, second in torch.combinations(torch.arange(len(SENTENCES))):
        scores = [float(embeddings[first] @ embeddings[second]) for embeddings in (on_htp, in_pytorch)]
        print(f"{scores[0]:7.3f}  {scores[1]:7.3f}  {SENTENCES[first]} | {SENTENCES[second]}")
    distance = float((1 - torch.cosine_similarity(on_htp, in_pytorch)).max())
    print(f"\nLargest cosine distance from PyTorch's embedding: {distance:.1e}")
    sys.exit(not distance < 0.01)
