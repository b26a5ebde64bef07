from pathlib import Path

from setuptools import find_packages, setup

SOURCE = "backends/qualcomm"
TRANSFORMERS = ["transformers>=5.27,<5.28", "timm", "sentence-transformers>=6,<7", "pillow", "soundfile", "soxr"]
MODELS = [
    "diffusers>=0.43,<0.44",
    *TRANSFORMERS,
    "monai>=1.6,<1.7",
    "kornia>=0.9,<0.10",
    "einops",
    "scikit-image",
]

setup(
    name="executorch-qnn-passes",
    version="0.1.0",
    description="Whole PyTorch models on the Snapdragon NPU: a plugin for ExecuTorch's Qualcomm backend",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    # The command is a package of its own so that --help does not import torch.
    package_dir={"qnn_passes": SOURCE, "qnn_passes_cli": "cli"},
    packages=["qnn_passes", "qnn_passes_cli", *(f"qnn_passes.{name}" for name in find_packages(SOURCE))],
    package_data={
        "qnn_passes": ["py.typed"],
        "qnn_passes.cost": ["*.json"],
        "qnn_passes.report": ["*.html"],
        "qnn_passes_cli": ["py.typed"],
    },
    entry_points={"console_scripts": ["qnn-passes = qnn_passes_cli.main:main"]},
    install_requires=[
        "executorch>=1.6,<1.7",
        "torch>=2.15,<2.16",
        "torchao>=0.18,<0.19",  # its private names are in use
        "numpy",
        "scipy",
        "onnx>=1.18",
        "qai-hub>=0.56",
        "onnxruntime-qnn>=2.3,<2.8; sys_platform == 'linux' and platform_machine == 'x86_64'",
        "jinja2",
        "networkx",
        "platformdirs",
        "pydantic>=2.11,<3",
        "rich",
        "typer",
    ],
    extras_require={
        "test": ["pytest", "pytest-xdist", "hypothesis", "expecttest", "docstring-parser"],
        "lint": ["ruff>=0.17,<0.18", "mypy>=2.5,<3"],
        "transformers": TRANSFORMERS,
        "models": MODELS,
        "bench": ["matplotlib", "onnxscript", "psutil", "torchvision"],
    },
)
