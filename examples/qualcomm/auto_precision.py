"""Lets the search choose each layer's precision for all-MiniLM-L6-v2, and checks it on sentences that it has not seen.

It downloads sentence-transformers/all-MiniLM-L6-v2 from huggingface.co, runs on Qualcomm's simulator, and takes a few
minutes. Give it a file name to get the HTML page too.
"""

import re
import sys
from pydoc_data.topics import topics

from sentence_similarity import LENGTH, NAME, Embedder
from transformers import AutoTokenizer

import qnn_passes

if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    manual = " ".join(" ".join(topics.values()).split())  # Python's own, as any English text would do
    sentences = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][A-Za-z ,]{20,}\.", manual)))[:40]
    samples = [
        tokenizer(sentence, padding="max_length", max_length=LENGTH, truncation=True, return_tensors="pt")
        for sentence in sentences
    ]
    lowered = qnn_passes.lower(
        Embedder().eval(), samples[0], precision="auto", calibration=samples[:32], metric="cosine", tolerance=0.01
    )
    verdict = lowered.verify(samples=samples[32:])
    print(lowered.report, verdict, sep="\n\n")
    if sys.argv[1:]:
        lowered.save_html(sys.argv[1], verdict)
    sys.exit(not verdict.ok)
