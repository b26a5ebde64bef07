"""Models by their folder, with samples as people have them."""

import json
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import timm
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer

import qnn_passes
from qnn_passes import QnnPassesError
from qnn_passes.transformers import lower_pretrained, media
from qnn_passes.transformers.pretrained import arguments_for

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "green", "blue"]
LINES = "red green\r\n\r\n  blue blue red green red blue green\r\ngreen\tred"


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def bert(folder, kind=transformers.BertModel, **settings):
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(WORDS)})
    config = transformers.BertConfig(vocab_size=8, max_position_embeddings=16, **SMALL, **settings)
    return saved(folder, kind(config), tokenizer)


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "my photos" / "cats").mkdir(parents=True)
    random = np.random.default_rng(0)
    for name, mode in (("a.png", "RGBA"), ("B.JPG", "RGB"), ("c10.bmp", "L"), ("c2.gif", "P")):
        patches = Image.fromarray(random.integers(256, size=(5, 7, 3), dtype=np.uint8))
        patches.resize((70, 50)).convert(mode).save(folder / name)
    for name in (".DS_Store", "Thumbs.db", "labels.csv"):
        (folder / name).write_text("no image")
    return folder.parent


@pytest.fixture
def lines(tmp_path):
    (file := tmp_path / "lines.txt").write_bytes(LINES.encode("utf-8-sig"))
    return file


def test_timm_takes_the_bytes_of_an_image(tmp_path, photos):
    model = timm.create_model("test_resnet", num_classes=5).eval()
    timm.models.save_for_hf(model, tmp_path / "model", safe_serialization=True)
    options = {"calibration": photos, "shapes": "1x3x32x32", "input_format": "nhwc,uint8"}
    lowered = lower_pretrained(tmp_path / "model", precision="16a8w", **options)
    assert (lowered.verdict.metric, lowered.report.fully_delegated) == ("top1", True)
    assert lowered.report.notes[0].endswith("cats/labels.csv.")
    lowered.save(tmp_path / "model.pte")
    pixels = torch.tensor(np.array(Image.open(photos / "cats/B.JPG").resize((32, 32))))[None]
    mean, std = (torch.tensor(model.pretrained_cfg[name]) for name in ("mean", "std"))
    with qnn_passes.load(tmp_path / "model.pte") as session:
        want = model(((pixels / 255 - mean) / std).permute(0, 3, 1, 2))
        torch.testing.assert_close(session.run(pixel_values=pixels)[0], want, atol=0.002, rtol=0)


def test_sentence_transformer_gives_its_own_embeddings(tmp_path, lines):
    SentenceTransformer(str(bert(tmp_path / "bert"))).save(str(tmp_path / "model"))
    lowered = lower_pretrained(tmp_path / "model", samples=lines, shapes=["1x6", (2, 8)])
    assert (lowered.verdict.metric, len(lowered.verdict.losses)) == ("cosine", 3 + 2)
    assert lowered.report.notes[0] == "In samples, 1 of 3 lines were cut to 8 tokens. The longest has 9."
    model = SentenceTransformer(str(tmp_path / "model"))
    inputs = model.tokenizer("red blue", padding="max_length", max_length=6, return_tensors="pt")
    torch.testing.assert_close(lowered(**inputs)[0], torch.tensor(model.encode("red blue")), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("kind", "labels", "metric", "last"),
    [
        (transformers.BertForSequenceClassification, 3, "top1", [2, 6, 3, 5, 3, 0]),
        (transformers.BertForSequenceClassification, 1, None, [2, 6, 3, 5, 3, 0]),
        (transformers.BertForTokenClassification, 3, "kl", [2, 6, 5, 3, 0, 0]),
    ],
)
def test_task_picks_the_metric_and_the_pairs(tmp_path, lines, kind, labels, metric, last):
    arguments, _ = arguments_for(bert(tmp_path / "model", kind, num_labels=labels), {"samples": lines}, "1x6", {})
    assert (arguments["metric"], [*arguments["samples"]][-1]["input_ids"].tolist()) == (metric, [last])
    assert arguments["model"](**arguments["inputs"]).shape[-1] == labels


def test_recordings_of_any_rate_and_length(tmp_path):
    sizes = {"conv_dim": [8, 8], "conv_stride": [5, 4], "conv_kernel": [10, 4], "num_conv_pos_embeddings": 16}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**SMALL, **sizes))
    folder = saved(tmp_path / "model", model, transformers.Wav2Vec2FeatureExtractor())
    for name, rate, channels in (("a.WAV", 44100, 2), ("b.flac", 16000, 1)):
        tone = np.sin(2 * np.pi * 400 * np.arange(rate // 10) / rate) / 2
        soundfile.write(tmp_path / name, np.stack([tone] * channels, 1), rate)
    arguments, _ = arguments_for(folder, {"samples": [tmp_path / "a.WAV", tmp_path / "b.flac"]}, (1, 1000), {})
    windows = torch.cat([sample["input_values"] for sample in arguments.pop("samples")])
    assert (windows.shape, arguments["metric"]) == ((4, 1000), "kl")
    torch.testing.assert_close(windows[:2, 20:780], windows[2:, 20:780], atol=0.02, rtol=0)
    assert qnn_passes.lower(**arguments).report.fully_delegated


def test_processor_that_flips_channels_and_keeps_no_shape(tmp_path, photos):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    model, processor = transformers.ResNetForImageClassification(config).eval(), transformers.MobileViTImageProcessor()
    folder, file = saved(tmp_path / "model", model, processor), photos / "cats/B.JPG"
    arguments, _ = arguments_for(folder, {"samples": file}, None, {"input_format": "uint8"})
    assert (
        arguments["input_format"] == "uint8,scale=1/255,mean=0.000000,0.000000,0.000000,std=1.000000,1.000000,1.000000"
    )
    want = model(**processor(Image.open(file), return_tensors="pt")).logits
    torch.testing.assert_close(arguments["model"](**arguments["inputs"]), want)
    pixels = arguments_for(folder, {"samples": file}, "1x3x50x70", {})[0]["inputs"]["pixel_values"]
    torch.testing.assert_close(pixels[0].permute(1, 2, 0), torch.tensor(np.array(Image.open(file))) / 255)


def test_images_are_upright_and_keep_their_brightness(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (4, 2)).save(tmp_path / "turned.jpg", exif=exif)
    Image.fromarray(np.full((2, 2), 100 * 257, np.uint16)).save(tmp_path / "deep.png")
    assert media.read_image(tmp_path / "turned.jpg").size == (2, 4)
    assert media.read_image(tmp_path / "deep.png").getpixel((0, 0)) == (100, 100, 100)


def test_bad_files_and_shapes_are_named(tmp_path, photos, lines):
    folder = bert(tmp_path / "model")
    (tmp_path / "wide.txt").write_text("red", "utf-16")
    (tmp_path / "blank.txt").write_text("\n")
    for arguments, message in (
        ({"calibration": photos}, "takes .txt files, and the folder .* has only other files, such as a.png"),
        ({"calibration": tmp_path / "wide.txt"}, "Cannot read .*wide.txt as UTF-8 text"),
        ({"calibration": [lines, tmp_path / "blank.txt"]}, "blank.txt has no text"),
        ({"samples": tmp_path / "absent"}, "There is no file or folder"),
        ({"shapes": "1x17"}, "from 3 to 16 tokens"),
        ({"shapes": "32"}, "batch x tokens, as in 1x16"),
    ):
        with pytest.raises(QnnPassesError, match=message):
            lower_pretrained(folder, **arguments)
    (photos / "cut.jpg").write_bytes((photos / "cats/B.JPG").read_bytes()[:700])
    with pytest.raises(QnnPassesError, match=r"Cannot read .*cut\.jpg as an image"):
        media.read_image(photos / "cut.jpg")


@pytest.mark.parametrize("file", ["config.json", "modules.json"])
def test_no_code_of_the_model_runs(tmp_path, file):
    folder = bert(tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = {
        "config.json": {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}},
        "modules.json": [{"idx": 0, "name": "0", "path": "", "type": "own.Model"}],
    }
    (folder / file).write_text(json.dumps(settings[file]))
    with pytest.raises(QnnPassesError, match="needs code of its own, which is never run here"):
        lower_pretrained(folder)
    assert not (tmp_path / "ran").exists()


def test_head_without_weights_is_refused(tmp_path):
    config = json.loads((file := bert(tmp_path) / "config.json").read_text())
    file.write_text(json.dumps(config | {"architectures": ["BertForSequenceClassification"]}))
    with pytest.raises(QnnPassesError, match="lacks weights of BertForSequenceClassification"):
        lower_pretrained(tmp_path)


@pytest.mark.sweep
def test_only_the_exporter_needs_its_interface():
    code = "import sys; sys.modules['transformers.exporters'] = None; import qnn_passes.transformers as own; "
    code += "print(own.lower_for_generation.__name__); own.QnnExporter"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (ended.stdout.strip(), "lacks the exporter interface" in ended.stderr) == ("lower_for_generation", True)
