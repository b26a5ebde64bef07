"""AI Hub's REST protocol on loopback. Its device is the HTP simulator, fed only with what was uploaded."""

import email
import http.server
import io
import itertools
import threading
import uuid

import h5py
import torch
from executorch.backends.qualcomm.utils.utils import from_context_binary
from executorch.runtime import Runtime
from qai_hub import public_api_pb2 as pb
from qai_hub.util.dataset_entries_converters import dataset_entries_to_h5, h5_to_dataset_entries

from qnn_passes.runtime.context_binary import read_graph
from qnn_passes.support.isolation import isolated

TOKEN = "secret-token-123"
# The attributes are spelled as in public records of the service.
DEVICES = {
    "Samsung Galaxy S24": ["chipset:qualcomm-snapdragon-8gen3", "chipset:sm8650", "hexagon:v75", "soc-model:57"],
    "Samsung Galaxy S23": ["chipset:qualcomm-snapdragon-8gen2", "chipset:sm8550", "hexagon:v73", "soc-model:43"],
    "Dragonwing IQ-9075 EVK": ["chipset:qualcomm-qcs9075", "hexagon:v73", "soc-model:77"],
    "Old Phone": ["chipset:sdm845", "soc-model:1"],
}


def execute(binary, entries):
    """Outputs by name. Inputs must come by name and in the binary's order."""
    inputs, outputs, _ = read_graph(binary, "SM8650", "forward")
    assert {name: arrays[0].shape for name, arrays in entries.items()} == inputs
    assert list(entries) == list(inputs)
    with open("forward.bin", "wb") as file:
        file.write(binary)
    bundle = from_context_binary("forward.bin", f"op_{uuid.uuid4().hex}")
    pte = bundle["edge_program_manager"].to_executorch().buffer
    method, results = Runtime.get().load_program(pte).load_method("forward"), []
    for sample in zip(*(entries[name] for name in bundle["inputs"]), strict=True):
        values = list(map(torch.from_numpy, sample))
        assert [value.dtype for value in values] == [tensor.dtype for tensor in bundle["inputs"].values()]
        assert torch.int64 not in [value.dtype for value in values], "no record shows that Hub passes int64"
        results.append([output.numpy().copy() for output in method.execute(values)])
    return dict(zip(outputs, map(list, zip(*results, strict=True)), strict=True))


class Hub(http.server.ThreadingHTTPServer):
    """`fault` is one of job_fails, never_ends, rate_limit, bad_token, renames and numbers.

    `events` lists submissions and polls.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Request)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault, self.versions, self.files, self.jobs, self.events = None, ["2.45", "2.51", "2.53"], {}, {}, []
        self.numbers = itertools.count()

    def poll(self, name):
        """The first poll starts the job."""
        job = self.jobs[name]
        if self.fault == "job_fails":
            job.job_state, job.failure_reason = pb.JOB_STATE_FAILED, "The device fell over"
        elif self.fault != "never_ends" and job.job_state == pb.JOB_STATE_CREATED:
            job.job_state = pb.JOB_STATE_RUNNING_INFERENCE
            threading.Thread(target=self.run, args=(name, job)).start()
        return pb.Job(inference_job=job)

    def run(self, name, job):
        try:
            with h5py.File(io.BytesIO(self.files[job.dataset.dataset_id])) as file:
                entries = h5_to_dataset_entries(file)
            outputs, _ = isolated(lambda: execute(self.files[job.model.model_id], entries), "The stand-in", 120)
            if self.fault == "numbers":
                outputs = {f"output_{index}": output for index, output in enumerate(outputs.values())}
            if self.fault == "renames":
                outputs = {key.replace("@", "_"): outputs[key] for key in reversed(outputs)}
            if self.fault == "integers":
                outputs = {key: [array.astype("uint8") for array in arrays] for key, arrays in outputs.items()}
            with h5py.File(data := io.BytesIO(), "w") as file:
                dataset_entries_to_h5(outputs, file)
            self.files[f"out-{name}"], job.job_state = data.getvalue(), pb.JOB_STATE_DONE
        except Exception as error:
            job.failure_reason, job.job_state = f"{error} {getattr(error, 'log', '')[-1500:]}", pb.JOB_STATE_FAILED


class _Request(http.server.BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        words = self.path.split("?")[0].removeprefix("/api/v1").strip("/").split("/")
        if words[0] != "files" and (
            self.headers["Authorization"] != f"token {TOKEN}" or self.server.fault == "bad_token"
        ):
            reply = 403, f"Refused: {self.headers['Authorization']}".encode()
        else:
            reply = self.route(self.server, body, self.command, *words)
        status, data = reply if isinstance(reply, tuple) else (200, reply.SerializeToString())
        self.send_response(status)
        self.send_header("Content-Type", "text/plain" if isinstance(reply, tuple) else "application/x-protobuf")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", "part")
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_PATCH = do_HEAD = respond

    def route(self, hub, body, *request):
        match request:
            case "GET", "devices":
                devices = [
                    pb.Device(name=name, os="14", attributes=["framework:qnn", *attributes])
                    for name, attributes in DEVICES.items()
                ]
                return pb.DeviceList(
                    devices=[
                        device
                        for device in devices
                        if "name=&" in self.path or device.name.replace(" ", "+") in self.path
                    ]
                )
            case "GET", "frameworks":
                return pb.FrameworkList(
                    frameworks=[pb.Framework(name="QAIRT", api_version=version) for version in hub.versions]
                )
            case "POST", "models" | "datasets":
                return pb.CreateUpdateResponse(
                    id=f"{request[1][0]}{next(hub.numbers)}", expiration_time={"seconds": 1 << 33}
                )
            case "GET", "models", name, "multipart_upload":
                urls = pb.FileMultipartUploadURL(urls=[f"{hub.url}/files/{name}"], upload_id="1", max_part_size=1 << 30)
                return pb.FileUploadResponse(multipart_url=urls)
            case "GET", "datasets", name, "upload_url":
                return pb.FileUploadResponse(
                    url=pb.FileUploadURL(url=f"{hub.url}/files/{name}", file_field_name="file")
                )
            case "PUT" | "POST", "files", name:
                form = email.message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode() + body)
                hub.files[name] = form.get_payload()[-1].get_payload(decode=True) if form.is_multipart() else body
                return 200, b""
            case "GET" | "HEAD", "files", name:
                return 200, hub.files[name]
            case "POST" | "PATCH", "models" | "datasets", name, *_:
                return pb.CreateUpdateResponse(id=name)
            case "GET", "models", name:
                return pb.Model(model_id=name, model_type=pb.MODEL_TYPE_QNN_CONTEXT_BINARY)
            case "GET", "datasets", name:
                return pb.Dataset(dataset_id=name, name=name, permanent=True)
            case "GET", "datasets", name, "download_data":
                return pb.FileDownloadResponse(
                    url=pb.FileDownloadURL(url=f"{hub.url}/files/{name}", filename="outputs.h5")
                )
            case "POST", "jobs":
                hub.events.append("submit")
                if hub.fault == "rate_limit" and len(hub.events) < 3:
                    return 429, b"Too many jobs"
                name = f"j{next(hub.numbers)}"
                hub.jobs[name] = job = pb.Job.FromString(body).inference_job
                job.inference_job_id, job.job_state = name, pb.JOB_STATE_CREATED
                return pb.CreateUpdateResponse(id=name)
            case "GET", "jobs", name:
                hub.events.append("poll")
                return hub.poll(name)
            case "GET", "jobs", name, "result":
                layers = [pb.LayerDetail(name="layer", compute_unit=pb.COMPUTE_UNIT_NPU)]
                detail = pb.ProfileDetail(
                    major_version=1, execution_time=2500, after_execution_peak_memory=4096, layer_details=layers
                )
                return pb.JobResult(
                    inference_job_result=pb.InferenceJobResult(output_dataset_id=f"out-{name}", detail=detail)
                )
        return 404, b"No such route"

    def log_message(self, *arguments):
        pass
