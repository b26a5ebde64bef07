import gc

import pytest
import torch
from hypothesis import HealthCheck, settings

from benchmarks import sweep

settings.register_profile(
    "quick", max_examples=20, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--target", default="simulator", help="where the case table runs: simulator, adb[:SERIAL] or aihub:DEVICE"
    )
    parser.addoption("--soc", default="SM8650", help="the case table's chip on the simulator")
    parser.addoption(
        "--update-table", action="store_true", help="write a generated table or page instead of checking it"
    )


@pytest.fixture(scope="session", autouse=True)
def warm():
    """Each lowering forks, and a warm parent spares it the first-use costs."""
    sweep.warm_up()
    gc.set_threshold(50_000)  # tracing makes many small objects, and the default spends a tenth of the time on them


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_real_hub(monkeypatch, tmp_path, request):
    """Only a run that asks for AI Hub may see the user's account."""
    if not request.config.getoption("--target").startswith("aihub") or "case_table" not in request.node.nodeid:
        monkeypatch.setenv("QAIHUB_CLIENT_INI", str(tmp_path / "no-such-client.ini"))


@pytest.fixture
def no_qat_folding(monkeypatch):
    """On seeing a batch norm, `convert_pt2e` spends 40 s exporting patterns that only a trained graph can match."""
    monkeypatch.setattr("torchao.quantization.pt2e.quantize_pt2e._fold_conv_bn_qat", lambda module: module)
