"""An adb server on loopback with one phone behind it. The phone is a folder, and its runner is the HTP simulator."""

import contextlib
import ctypes
import os
import socket
import socketserver
import stat
import struct
import subprocess
import threading
from pathlib import Path

import torch
from executorch.runtime import Runtime

from qnn_passes.errors import NativeError
from qnn_passes.runtime.pte import Pte
from qnn_passes.support.isolation import isolated

DEVICE_TMP = "/data/local/tmp"
# Pushed as qnn_executor_runner. It hands its call to the server, which has the simulator loaded already.
RUNNER = '#!/bin/sh\nprintf "%s\\n" RUN "$PWD" "$LD_LIBRARY_PATH" "$ADSP_LIBRARY_PATH" "$@"\n'
FLAGS = {
    "model_path": "model.pte",
    "output_folder_path": "outputs",
    "input_list_path": "input_list.txt",
    "performance_output_path": "inference_speed.txt",
    "iteration": "1",
    "warm_up": "0",
    "method_index": "0",
    "shared_buffer": "false",
}
LIBRARIES = {
    "libQnnHtp.so",
    "libQnnHtpV75Stub.so",
    "libQnnHtpV75Skel.so",
    "libQnnSystem.so",
    "libqnn_executorch_backend.so",
}


class Phone(socketserver.ThreadingTCPServer):
    """`fault` is one of full, disconnect, hang, crash, no_outputs and short_output."""

    daemon_threads = True

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.root, self.devices, self.soc, self.fault, self.pushed = root, {"PHONE1": "device"}, "SM8650", None, []
        self.stopped, self.runs = threading.Event(), []

    def local(self, text):
        return text.replace(DEVICE_TMP, str(self.root))

    def shell(self, command):
        script = f"getprop() {{ echo {self.soc}; }}; {self.local(command)}"
        done = subprocess.run(
            ["sh", "-c", script], cwd=self.root, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        return (
            self.run(*done.stdout.splitlines()[1:])
            if done.stdout.startswith("RUN\n")
            else (done.returncode, done.stdout)
        )

    def run(self, folder, libraries, dsp_libraries, *arguments):
        if self.fault == "disconnect":
            self.devices = {}
            raise ConnectionAbortedError
        if self.fault == "hang":
            self.stopped.wait(60)
        if self.fault == "crash" or not set(os.listdir(libraries)) & set(os.listdir(dsp_libraries)) >= LIBRARIES:
            return 139, "Segmentation fault\n"
        flags, folder = dict(argument.removeprefix("--").split("=") for argument in arguments), Path(folder)
        if set(flags) - FLAGS.keys():
            return 1, "ERROR: unknown command line flag\n"
        self.runs.append(flags := FLAGS | flags)
        try:
            return isolated(lambda: self.main(flags, folder), "The runner", 120)[0]
        except NativeError as error:  # its checks abort
            return 134, f"{error}\n"

    def main(self, flags, folder):
        """`main` of qnn_executor_runner.cpp, in its order. Each execution takes 1.5 ms, and the first 11 more."""
        os.chdir(folder)
        pte = Pte(Path(flags["model_path"]).read_bytes())
        program = Runtime.get().load_program(pte.buffer_for(self.soc))._program
        name = program.get_method_name(int(flags["method_index"]))
        method, slots = program.load_method(name), pte.of(name).inputs
        if self.fault == "no_outputs" or not (listing := Path(flags["input_list_path"])).exists():
            return 0, "Input list not provided. Inputs prepared with default values set.\n"
        lines, elapsed = listing.read_text().splitlines(), 0
        for number, line in enumerate(lines):
            files = [Path(name).read_bytes() for name in line.split(" ")]
            assert [len(file) for file in files] == [slot.size for slot in slots], "mismatch with input files"
            for _ in range(int(flags["warm_up"]) + int(flags["iteration"])):
                # It sets no input between them. Python's runtime does, so it gets what the last run left there.
                method.set_inputs([slot.from_bytes(data) for slot, data in zip(slots, files, strict=True)])
                method.execute()
                if not pte.shared_buffer:  # whose inputs are the caller's memory
                    files = left_in_inputs(pte.of(name), method)
            elapsed += 1.5 * int(flags["iteration"]) + 11 * (number == 0 and flags["warm_up"] == "0")
            for index, output in enumerate(method.get_outputs()):
                data = output.flatten().view(torch.uint8).numpy().tobytes()
                with contextlib.suppress(OSError):  # it makes no folder, and does not check the stream
                    file = Path(flags["output_folder_path"], f"output_{number}_{index}.raw")
                    file.write_bytes(data[: -1 if self.fault == "short_output" else None])
        Path(flags["performance_output_path"]).write_text(f"{elapsed / len(lines):g}")
        return 0, ""


def left_in_inputs(pte, method):
    """The bytes now in the planned memory of each input, found from the address of an output in the same arena."""
    inputs, outputs = (
        [pte.plan.values[index].val.allocation_info for index in side] for side in (pte.plan.inputs, pte.plan.outputs)
    )
    pairs = zip(method.get_outputs(False), outputs, strict=True)
    arena = next(value.data_ptr() - place.memory_offset for value, place in pairs if place and place.memory_id == 1)
    return [
        ctypes.string_at(arena + place.memory_offset, slot.size) for place, slot in zip(inputs, pte.inputs, strict=True)
    ]


class _Connection(socketserver.StreamRequestHandler):
    def handle(self):
        phone = self.server
        while size := self.rfile.read(4):
            service = self.rfile.read(int(size, 16)).decode()
            if service == "host:version":
                return self.answer("0029")
            if service == "host:devices":
                return self.answer("".join(f"{serial}\t{state}\n" for serial, state in phone.devices.items()))
            if service.startswith("host") and not any(serial in service for serial in phone.devices):
                return self.answer("device not found", b"FAIL")
            if service.endswith(":features"):
                return self.answer("shell_v2")
            self.wfile.write(b"OKAY")
            if service.startswith("host:tport"):
                self.wfile.write(struct.pack("<Q", 1))
            elif service.startswith("shell"):
                return self.shell(service.partition(":")[2])
            elif service == "sync:":
                return self.sync()

    def answer(self, text, status=b"OKAY"):
        self.wfile.write(status + f"{len(text):04x}{text}".encode())

    def shell(self, command):
        try:
            status, text = self.server.shell(command)
            self.wfile.write(struct.pack("<BI", 1, len(text)) + text.encode() + struct.pack("<BIB", 3, 1, status))
            self.connection.shutdown(socket.SHUT_WR)
            self.rfile.read()  # closing over the client's unread packets would reset the connection
        except ConnectionError:
            pass

    def sync(self):
        while (request := self.packet())[0] not in (b"QUIT", b""):
            kind, path = request[0], Path(self.server.local(request[1].decode()).split(",")[0])
            if kind == b"STAT":
                self.wfile.write(b"STAT" + (self.facts(path) if path.exists() else bytes(12)))
            elif kind == b"LIST":
                for entry in path.iterdir():
                    self.wfile.write(
                        b"DENT" + self.facts(entry) + struct.pack("<I", len(entry.name)) + entry.name.encode()
                    )
                self.wfile.write(b"DONE" + bytes(16))
            elif kind == b"RECV":
                data = path.read_bytes()
                for start in range(0, len(data), 65536):
                    self.send(b"DATA", data[start : start + 65536])
                self.send(b"DONE")
            elif kind == b"SEND":
                data = b"".join(chunk for _, chunk in iter(self.packet, (b"DONE", b"")))
                if self.server.fault == "full":
                    self.send(b"FAIL", b"write failed: No space left on device")
                    continue
                path.write_bytes(data)
                self.server.pushed.append(path.name)
                self.send(b"OKAY")

    def packet(self):
        header = self.rfile.read(8)
        kind = header[:4]
        return kind, self.rfile.read(struct.unpack("<I", header[4:])[0]) if kind not in (b"DONE", b"") else b""

    def send(self, kind, data=b""):
        self.wfile.write(kind + struct.pack("<I", len(data)) + data)

    @staticmethod
    def facts(path):
        return struct.pack("<III", (stat.S_IFDIR if path.is_dir() else stat.S_IFREG) | 0o755, path.stat().st_size, 0)
