"""The real adb program, against a stand-in server."""

import runpy
import shutil

import pytest
import torch
from helpers import ROOT, Fn, compiled, lowered_tangle, serving
from stand_in_adb import RUNNER, Phone
from test_case_table import run_table

import qnn_passes
from benchmarks.outcome import error_of
from qnn_passes import Adb, QnnPassesError
from qnn_passes.runtime import adb
from qnn_passes.selftest import selftest

pytestmark = [
    pytest.mark.skipif(not shutil.which("adb"), reason="adb is not installed"),
    pytest.mark.xdist_group("devices"),
]
FILES = {
    "my build/examples/qualcomm/executor_runner/qnn_executor_runner": RUNNER,
    "my build/backends/qualcomm/libqnn_executorch_backend.so": "",
    "my sdk/lib/hexagon-v75/unsigned/libQnnHtpV75Skel.so": "",
    **{
        f"my sdk/lib/aarch64-android/libQnn{name}.so": "v2.51.0.260929"
        for name in ("Htp", "HtpV75Stub", "HtpPrepare", "System")
    },
}


@pytest.fixture
def phone(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "phone").mkdir()
    with serving(Phone(tmp_path / "phone")) as server:
        for name in ("ANDROID_SERIAL", "ADB_SERVER_SOCKET", "ANDROID_ADB_SERVER_ADDRESS"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("ANDROID_ADB_SERVER_PORT", str(server.server_address[1]))
        monkeypatch.setenv("EXECUTORCH_ANDROID_BUILD", str(tmp_path / "my build"))
        server.target = lambda **options: Adb(sdk_root=tmp_path / "my sdk", **options)
        yield server
        server.stopped.set()


def run(target):
    model, lowered = lowered_tangle()
    return lowered.run(*model.inputs, target=target)


def test_verify_gives_outputs_and_latency_and_cleans_up(phone):
    (phone.root / "someone else's").write_text("")
    verdict = lowered_tangle()[1].verify(
        target=phone.target(host=f"127.0.0.1:{phone.server_address[1]}"), locate_fault=False
    )
    assert (verdict.ok, verdict.latency_ms) == (True, 1.5)
    assert [folder.name[:4] for folder in (phone.root / "qnn_passes").iterdir()] == ["lib-"]
    assert (phone.root / "someone else's").exists()


@pytest.mark.parametrize("function", [lambda x, _: (x * 2).tanh().exp() * 3, lambda x, total: total.add_(x) * 2])
def test_outputs_come_from_a_single_run(phone, monkeypatch, function):
    x = torch.randn(4, 8)
    lowered = compiled(Fn(lambda x, total: function((x * 2).sin(), total), torch.ones(4, 8)), x, keep_on_cpu="sin")
    outputs, expected = lowered.run(x, target=phone.target()), [function((x * 2).sin(), torch.ones(4, 8))]
    assert (error_of(outputs, expected) < 0.01, outputs.latency_ms) == (True, 1.5)
    execute = adb._execute
    monkeypatch.setattr(adb, "_execute", lambda *arguments: execute(*arguments[:-2], 1, 10))
    assert error_of(lowered.run(x, target=phone.target()), expected) > 0.2, "the last of many runs is wrong"


def test_samples_methods_and_sessions(phone, tmp_path):
    total, x = torch.zeros(3), torch.ones(3)
    methods = {
        "add": Fn(lambda x, total: total.add_(x) * 1.5, total),
        "sub": Fn(lambda x, total: total.sub_(x) * 2, total),
    }
    lowered = compiled(methods, {"add": x, "sub": x}, soc=["SM8550", "SM8650"], shared_buffer=True)
    verdict = lowered.verify(samples=[x, x * 2, x], method="sub", target=phone.target(), locate_fault=False)
    assert (verdict.ok, len(verdict.losses), phone.pushed.count("model.pte")) == (True, 3, 1)
    assert (phone.runs[0]["method_index"], phone.runs[0]["shared_buffer"]) == ("1", "true")
    lowered.save(tmp_path / "model.pte")
    with qnn_passes.load(tmp_path / "model.pte", phone.target(iterations=1)) as session:
        assert [round(float(session.run(x, method="sub")[0][0])) for _ in range(2)] == [-2, -4]
        with pytest.raises(QnnPassesError, match="add would not see the state that sub left"):
            session.run(x, method="add")
        session.reset()
        assert float(session.run(x, method="add")[0][0]) == pytest.approx(1.5, abs=0.01)


@pytest.mark.rule_off
def test_selftest(phone):
    result = selftest(phone.target(iterations=1), only=["short_conv1d"])
    assert [(fault.without_rule.outcome, fault.with_rule.outcome) for fault in result.faults] == [
        ("wrong", "right")
    ] * 2
    phone.fault = "crash"
    with pytest.raises(QnnPassesError, match="The runner crashed"):
        selftest(phone.target())


def test_libraries_are_pushed_only_when_they_change(phone, tmp_path):
    run(phone.target()), run(phone.target())
    assert (phone.pushed.count("libQnnHtp.so"), phone.pushed.count("model.pte")) == (1, 2)
    (tmp_path / "my sdk/lib/aarch64-android/libQnnHtp.so").write_text("v2.53.0.261201")
    run(phone.target())
    assert phone.pushed.count("libQnnHtp.so") == 2


def test_choosing_a_device(phone, monkeypatch):
    phone.devices, phone.soc = {"A": "offline", "10:5555": "device"}, "sm8750p"
    assert phone.target(serial="10:5555").soc() == "SM8750"
    monkeypatch.setenv("ANDROID_SERIAL", "10:5555")
    assert phone.target().soc() == "SM8750"


def test_case_table_and_example(phone, tmp_path, monkeypatch):
    cases = [("nn.ReflectionPad3d", "8a8w"), ("masks and logic", "fp16")]
    assert run_table(phone.target(), cases) == dict.fromkeys(cases, "ok")
    from qnn_passes import sdk

    (tmp_path / "my sdk" / sdk.HOST_LIBRARIES).symlink_to(sdk.require().libraries)
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path / "my sdk"))
    example = runpy.run_path(str(ROOT / "examples/qualcomm/on_device.py"))
    assert example["main"](["--target", "adb:PHONE1"]) == 0


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"devices": {}}, "finds no device"),
        ({"devices": {"A": "device", "B": "device"}}, "several devices: A, B"),
        ({"devices": {"A": "unauthorized"}}, "accept the USB debugging prompt"),
        ({"devices": {"A": "offline"}}, "is offline"),
        ({"soc": "SM8550"}, "compiled for SM8650, and device PHONE1 has SM8550"),
        ({"soc": "Tensor"}, "does not know"),
        ({"fault": "full"}, "no space left"),
        ({"fault": "disconnect"}, "disconnected during the run"),
        ({"fault": "hang"}, "did not finish in 3 s"),
        ({"fault": "crash"}, "crashed .* status 139: Segmentation fault"),
        ({"fault": "no_outputs"}, "did not write output 0"),
        ({"fault": "short_output"}, "Output 0 has 239 bytes"),
    ],
)
def test_faults(phone, state, message):
    vars(phone).update(state)
    with pytest.raises(QnnPassesError, match=message):
        run(phone.target(timeout=3 if phone.fault == "hang" else 60))
    assert phone.fault == "disconnect" or not list(phone.root.glob("qnn_passes/run-*"))


def test_missing_and_old_files(phone, tmp_path, monkeypatch):
    (tmp_path / "my sdk/lib/aarch64-android/libQnnHtp.so").write_text("v2.37.0.250724")
    with pytest.raises(QnnPassesError, match=r"QNN 2\.37, older than the compiler's 2\.51"):
        run(phone.target())
    with pytest.raises(
        QnnPassesError, match=r"(?s)qnn_executor_runner.*build\.sh.*libQnnHtpV75Skel\.so.*Software Center"
    ):
        run(Adb(build_folder=tmp_path, sdk_root=tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(QnnPassesError, match="adb is not on PATH"):
        run("adb")
    assert not phone.pushed
