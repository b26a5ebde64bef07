"""The real qai_hub client, against a stand-in server."""

import traceback

import pytest
import qai_hub
import torch
from helpers import Fn, compiled, lowered_tangle, serving
from qai_hub.public_rest_api import ClientConfig
from stand_in_hub import TOKEN, Hub
from test_case_table import run_table

from qnn_passes import AiHub, QnnPassesError
from qnn_passes.runtime import ai_hub
from qnn_passes.runtime.pte import Pte
from qnn_passes.selftest import selftest

pytestmark = pytest.mark.xdist_group("devices")


@pytest.fixture
def hub():
    with serving(Hub()) as server:
        client = qai_hub.Client(ClientConfig(api_token=TOKEN, api_url=server.url, web_url=server.url, verbose=False))
        server.target = lambda device="samsung galaxy s24", **options: AiHub(device, client, **options)
        yield server


def run(target):
    model, lowered = lowered_tangle()
    return lowered.run(*model.inputs, target=target)


@pytest.mark.parametrize("fault", [None, "renames", "numbers", "rate_limit"])
def test_outputs_and_profile(hub, fault):
    hub.fault = fault
    outputs = run(hub.target())
    torch.testing.assert_close(list(outputs), list(run("simulator")), atol=0, rtol=0)
    assert (outputs.latency_ms, outputs.profile["peak_memory_bytes"], outputs.profile["layers"][0]["compute_unit"]) == (
        2.5,
        4096,
        "NPU",
    )
    assert [job.options for job in hub.jobs.values()] == ["--qairt_version 2.51"]


def test_rows_of_the_case_table_share_a_job(hub):
    cases = [("nn.ReflectionPad3d", "fp16"), ("permute, softmax, matmul above rank 5", "fp16")]
    assert run_table(hub.target(), cases) == dict.fromkeys(cases, "ok")
    assert len(hub.jobs) == 1


def test_chip_is_read_from_its_number(hub):
    assert hub.target("Dragonwing IQ-9075 EVK").soc() == "QCS9100"


def test_samples_in_one_job_with_unused_and_int64_inputs_and_several_chips(hub):
    model = Fn(lambda unused, ids, x, table: table(ids) + x, torch.nn.Embedding(9, 4))
    samples = [(torch.ones(2), torch.randint(9, [3]), torch.randn(4)) for _ in range(3)]
    verdict = compiled(model, samples[0], soc="SM8550,SM8650").verify(samples=samples, target=hub.target())
    assert (verdict.ok, len(verdict.losses), len(hub.jobs)) == (True, 3, 1)


@pytest.mark.parametrize(
    ("model", "x", "message"),
    [
        (torch.nn.Embedding(9, 4), torch.arange(3), "Input 0 is int64.*build with int32"),
        (Fn(lambda x, last: last.copy_(x.sin()) * 2, torch.ones(3)), torch.ones(3), "mutable buffers"),
    ],
)
def test_what_hub_cannot_run_is_refused(hub, model, x, message):
    with pytest.raises(QnnPassesError, match=message):
        hub.target().run(Pte(compiled(model, x).buffer), [x])
    assert not hub.files


@pytest.mark.sweep
def test_selftest(hub):
    result = selftest(hub.target(), only=["indexing"])
    assert [(op.result.outcome, op.result.latency_ms) for op in result.operators] == [("right", 2.5)] * 2
    assert f"{result.operators[0].result.cycles:,}" in str(result)


def test_configuration_file(hub, tmp_path, monkeypatch):
    with pytest.raises(QnnPassesError, match="Run `qai-hub configure"):
        run("aihub:Samsung Galaxy S24")
    file = tmp_path / "client.ini"
    file.write_text(f"[api]\napi_token = {TOKEN}\napi_url = {hub.url}\nweb_url = {hub.url}\n")
    monkeypatch.setenv("QAIHUB_CLIENT_INI", str(file))
    assert AiHub("Samsung Galaxy S23").soc() == "SM8550"
    file.write_text(f"api_token = {TOKEN}\n")
    with pytest.raises(QnnPassesError, match="configuration cannot be read"):
        run("aihub:Samsung Galaxy S24")


@pytest.mark.parametrize(
    ("device", "versions", "message"),
    [
        ("Samsung Galaxy S23", ["2.51"], "compiled for SM8650, and AI Hub's Samsung Galaxy S23 has SM8550"),
        ("Old Phone", ["2.51"], "chipset sdm845"),
        ("Galaxy S24", ["2.51"], "Did you mean 'Samsung Galaxy S24'"),
        ("Samsung Galaxy S24", ["2.9", "2.45"], "compiled by QNN 2.51, and AI Hub offers only 2.9, 2.45"),
    ],
)
def test_refused_before_uploading(hub, device, versions, message):
    hub.versions = versions
    with pytest.raises(QnnPassesError, match=message):
        run(hub.target(device))
    assert not hub.files


def test_program_with_cpu_operators_is_refused(hub):
    x = torch.randn(2, 3)
    with pytest.raises(QnnPassesError, match=r"leaves aten::tanh\.out on the CPU"):
        compiled(torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh()), x, keep_on_cpu="tanh").run(
            x, target=hub.target()
        )
    assert not hub.files


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("job_fails", r"The device fell over. See http://127.0.0.1:\d+/jobs/j"),
        ("never_ends", r"did not finish in time, and goes on at http://127.0.0.1:\d+/jobs/j"),
        ("bad_token", "AI Hub failed"),
    ],
)
def test_faults(hub, fault, message):
    hub.fault = fault
    with pytest.raises(QnnPassesError, match=message) as caught:
        run(hub.target(timeout=1))
    assert TOKEN not in "".join(traceback.format_exception(caught.value))


def test_output_of_another_kind_is_refused(hub):
    hub.fault = "integers"
    with pytest.raises(QnnPassesError, match=r"as torch\.uint8, where float32"):
        run(hub.target())


def test_ctrl_c_names_the_jobs_that_go_on(hub, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(ai_hub, "_collect", interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        run(hub.target())
    assert f"{hub.url}/jobs/j" in caught.value.__notes__[0]
