"""Runs many jobs, each in a process of its own under limits of time and memory, and resumes where it stopped."""

import atexit
import contextlib
import gc
import hashlib
import importlib.metadata
import itertools
import json
import logging
import os
import resource
import signal
import sys
import tempfile
import warnings
from pathlib import Path

from qnn_passes.support.cache import source_digest  # isort: skip (first, so that ExecuTorch finds the SDK)
import torch
from executorch.backends.qualcomm.utils.qnn_sdk_setup import disable_mkldnn_on_amd
from executorch.exir import to_edge

from qnn_passes.backend.to_edge import decompositions

ROOT = Path(__file__).resolve().parents[1]
MEMORY_LIMIT = 9 << 30


def journal(name, route):
    """The file of a sweep's results. Its name changes with the code measured, so stale results are never resumed."""
    digest = hashlib.sha256(
        " ".join(map(importlib.metadata.version, ("executorch", "torch", "onnxruntime-qnn"))).encode()
    )
    for file in sorted(Path(__file__).parent.glob("*.py")):  # the cases, and how they are judged
        digest.update(file.read_bytes())
    if route != "stock":
        digest.update(source_digest().encode())
    return ROOT / "build" / "sweeps" / f"{name}.{route}.{digest.hexdigest()[:10]}.jsonl"


def run(works, file=None, jobs=2, seconds=600):
    """{name: result} for {name: work}. Results are appended to `file`, and those already in it are not run again."""
    results = dict(map(json.loads, file.read_text().splitlines())) if file and file.exists() else {}
    waiting = [(name, work) for name, work in works.items() if name not in results]
    for name, result in results_of(waiting, jobs, seconds) if waiting else ():
        results[name] = result
        print(f"[{len(results)}/{len(works)}]", name, results[name], file=sys.stderr)
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("a") as lines:
                print(json.dumps([name, results[name]]), file=lines)
    return {name: results[name] for name in works}


def results_of(works, jobs, seconds):
    """Yields (name, result) for each (name, work), as they end."""
    warm_up()
    waiting, running = iter(works), {}
    try:
        while True:
            for name, work in itertools.islice(waiting, jobs - len(running)):
                report = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed in _collect)
                running[_start(work, report, seconds)] = name, report
            if not running:
                return
            pid, status = os.wait()
            if pid in running:
                name, report = running.pop(pid)
                yield name, _collect(report, status)
    finally:
        for pid in running:
            os.kill(pid, signal.SIGKILL)


def warm_up():
    """Pays first-use costs once, before forking."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    disable_mkldnn_on_amd()
    decompositions()
    to_edge(torch.export.export(torch.nn.Linear(2, 2), (torch.randn(2),))).to_executorch()
    gc.freeze()
    atexit.register(gc.unfreeze)


def _start(work, report, seconds):
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    try:
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT,) * 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.alarm(seconds)
        torch.set_num_threads(1)  # makes the thread pool anew, which threads that load weights would race to do
        try:
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                result = work()
        except Exception as error:
            ours = type(error).__module__.startswith("qnn_passes")
            result = {
                "outcome": "refused" if ours else "error",
                "why": f"{type(error).__name__}: {' '.join(str(error).split())[:200]}",
            }
        json.dump(result, report)
        report.flush()
    finally:
        os._exit(0)


def _collect(report, status):
    with report:
        report.seek(0)
        text = report.read()
    late = os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGALRM
    return json.loads(text) if text else {"outcome": "timeout" if late else "crash"}
