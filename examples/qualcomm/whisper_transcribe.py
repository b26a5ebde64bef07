"""OpenAI's pretrained Whisper tiny transcribes a recording, with its encoder and decoder on the HTP.

It downloads openai/whisper-tiny from huggingface.co. The simulator needs some minutes for the encoder.
"""

import argparse
import wave

import numpy as np
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from qnn_passes.transformers import lower_for_generation

NAME, RATE = "openai/whisper-tiny", 16_000
# Read for LibriVox, and in Debian's package pocketsphinx-testdata.
RECORDING = "/usr/share/pocketsphinx/test/data/librivox/sense_and_sensibility_01_austen_64kb-0880.wav"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", nargs="?", default=RECORDING, help="a WAV file: 16 kHz, mono, 16 bits, to 30 s")
    try:
        with wave.open(parser.parse_args().recording) as file:
            if file.getparams()[:3] != (1, 2, RATE):
                parser.error("The recording must be 16 kHz, mono and 16 bits.")
            samples = np.frombuffer(file.readframes(30 * RATE), np.int16) / 32768
    except (OSError, EOFError, wave.Error) as error:
        parser.error(f"Cannot read the recording: {error}")

    processor, model = WhisperProcessor.from_pretrained(NAME), WhisperForConditionalGeneration.from_pretrained(NAME)
    features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    generator = lower_for_generation(model, max_length=128, prefill_length=1, source=features)
    print(generator.report, flush=True)
    for name, writer in (("PyTorch", model), ("Simulator", generator)):
        tokens = writer.generate(features, language="en", task="transcribe", max_new_tokens=96)
        print(f"{name}:{processor.decode(tokens[0], skip_special_tokens=True)}", flush=True)
