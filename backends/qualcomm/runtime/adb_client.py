"""The adb program, with a time-out on every call and its failures in plain words."""

import os
import shlex
import shutil
from dataclasses import dataclass
from subprocess import DEVNULL, PIPE, STDOUT, TimeoutExpired, run

from ..errors import DeviceError

_STATES = {
    "unauthorized": "is unauthorized. Unlock it and accept the USB debugging prompt.",
    "offline": "is offline. Plug it in again, or run `adb reconnect`.",
}


@dataclass(frozen=True)
class AdbClient:
    """Runs adb commands. `host` is an adb server, as HOST or HOST:PORT."""

    host: str | None
    timeout: float
    serial: str | None = None

    def devices(self) -> dict[str, str]:
        """Returns the state of each device, by serial."""
        rows = [line.split("\t") for line in self.call("devices").splitlines() if "\t" in line]
        if not rows:
            raise DeviceError("adb finds no device. Connect one and turn on USB debugging.")
        return {name: state.strip() for name, state, *_ in rows}

    def pick(self, serial: str | None) -> "AdbClient":
        """Returns a client for the named device, the one in ANDROID_SERIAL, or the only one."""
        states, serial = self.devices(), serial or os.environ.get("ANDROID_SERIAL") or None
        if serial is None and len(states) > 1:
            raise DeviceError(f"adb finds several devices: {', '.join(states)}. Name one, as in adb:{min(states)}.")
        serial = serial or next(iter(states))
        if serial not in states:
            raise DeviceError(f"adb has no device {serial}. It finds: {', '.join(states)}.")
        if states[serial] != "device":
            raise DeviceError(f"Device {serial} {_STATES.get(states[serial], f'is not ready ({states[serial]}).')}")
        return AdbClient(self.host, self.timeout, serial)

    def call(self, *arguments: str) -> str:
        """Runs an adb command and returns its output. Any failure raises."""
        status, text = self.attempt(*arguments)
        if status:
            raise DeviceError(f"`adb {arguments[0]}` failed: {last_lines(text)}", text)
        return text

    def shell(self, *commands: list[str]) -> str:
        """Runs commands on the device until one fails, with their arguments quoted."""
        return self.call("shell", " && ".join(map(shlex.join, commands)))

    def attempt(self, *arguments: str) -> tuple[int, str]:
        """Runs an adb command and returns its exit status and output. Only a full disk or a lost device raises."""
        if not (program := shutil.which("adb")):
            raise DeviceError("adb is not on PATH. Install Android's platform tools, such as Debian's package adb.")
        host, _, port = (self.host or "").partition(":")
        flags = {"-H": host, "-P": port, "-s": self.serial}
        command = [program, *(word for flag, value in flags.items() if value for word in (flag, value)), *arguments]
        try:
            done = run(command, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, errors="replace", timeout=self.timeout)
        except TimeoutExpired:
            way_out = "Check the device, or raise `timeout`."
            raise DeviceError(f"`adb {arguments[0]}` did not finish in {self.timeout:g} s. {way_out}") from None
        if done.returncode and "No space left" in done.stdout:
            raise DeviceError(f"Device {self.serial} has no space left. Free some under /data/local/tmp.", done.stdout)
        server = AdbClient(self.host, self.timeout)
        if done.returncode and self.serial and f"{self.serial}\tdevice" not in server.call("devices"):
            raise DeviceError(f"Device {self.serial} was disconnected during the run. Reconnect it.", done.stdout)
        return done.returncode, done.stdout


def last_lines(text: str) -> str:
    """Returns the end of a command's output as one short line."""
    return " / ".join(text.strip().splitlines()[-4:])[:600]
