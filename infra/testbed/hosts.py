"""Hosts with their own address, name, processes and disk, on a bridge with no external route."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
NETWORK = "10.77.0"
_BRIDGE = "testbed"

# The init process of a host. It exits when its stdin closes, which kills the host's processes.
_BOOT_SCRIPT = r"""
set -e
name=$1 disk=$2 checkout=$3; shift 3
exec {disk_fd}<"$disk"
fds=()
for path; do exec {fd}<"$path"; fds+=("$fd"); done
for hidden in "$checkout" "$HOME" /var/tmp /dev/shm; do
  [ ! -d "$hidden" ] || mount -t tmpfs none "$hidden"
done
mount --no-canonicalize --bind "/proc/self/fd/$disk_fd" /tmp
n=0
for path; do
  mkdir -p "$path"
  mount --no-canonicalize --bind "/proc/self/fd/${fds[n++]}" "$path"
done
mkdir -p /tmp/home
hostname "$name"
ip link set lo up
echo booted
read -r _
"""


def is_isolated() -> bool:
    return os.geteuid() == 0 and [name for _, name in socket.if_nameindex()] == ["lo"]


def create_bridge() -> None:
    if not is_isolated():
        raise RuntimeError("The test cluster needs an empty network namespace: see .ci/isolated.")
    _run_ip_commands(f"link add {_BRIDGE} type bridge", f"addr add {NETWORK}.254/24 dev {_BRIDGE}")
    _run_ip_commands(f"link set {_BRIDGE} up")


def remove_bridge() -> None:
    _run_ip_commands(f"link delete {_BRIDGE}")


def get_child_pid(process: subprocess.Popen) -> int:
    """`unshare` and `nsenter` fork, and do not forward signals."""
    return int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())


class Host:
    def __init__(
        self,
        name: str,
        number: int,
        disk: Path,
        environment: Mapping[str, str],
        visible_paths: Sequence[Path] = (),
    ) -> None:
        """Of /tmp, the home directory and the checkout, the host mounts only `visible_paths`."""
        self.name, self.address, self.disk = name, f"{NETWORK}.{number}", disk
        self.environment = {"HOME": "/tmp/home", "LANG": "C.UTF-8", **environment}
        paths = {Path(sys.prefix), Path(sys.base_prefix), *visible_paths}
        self._visible_paths = sorted(path for path in paths if path.exists())
        self._init_process: subprocess.Popen | None = None
        self._service_processes: list[subprocess.Popen] = []

    def boot(self) -> None:
        self.disk.mkdir(parents=True, exist_ok=True)
        namespaces = ["--net", "--mount", "--uts", "--ipc", "--pid", "--mount-proc"]
        arguments = [self.name, self.disk, CHECKOUT, *self._visible_paths]
        self._init_process = subprocess.Popen(
            [
                "unshare",
                *namespaces,
                "--kill-child",
                "bash",
                "-c",
                _BOOT_SCRIPT,
                "boot",
                *arguments,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        if (first_line := self._init_process.stdout.readline()) != b"booted\n":
            self._init_process = None
            raise RuntimeError(f"The host {self.name} did not boot: {first_line.decode()}")
        init_pid = get_child_pid(self._init_process)
        _run_ip_commands(f"link add {self.name} type veth peer name eth0 netns {init_pid}")
        _run_ip_commands(f"link set {self.name} master {_BRIDGE} up")
        setup = f"ip addr add {self.address}/24 dev eth0 && ip link set eth0 up"
        self.run_command("sh", "-c", setup)

    def power_off(self) -> None:
        """Remove the link and kill every process, to simulate a lost host."""
        if self._init_process:
            _run_ip_commands(f"link delete {self.name}")
            os.kill(get_child_pid(self._init_process), signal.SIGKILL)
            self._init_process.communicate()
            for process in self._service_processes:
                process.wait()
            self._init_process, self._service_processes = None, []

    def set_link_state(self, is_up: bool) -> None:
        _run_ip_commands(f"link set {self.name} {'up' if is_up else 'down'}")

    def popen(self, *command: object, env: Mapping[str, str] = {}, **options) -> subprocess.Popen:
        init_pid = get_child_pid(self._init_process)
        enter = f"nsenter -t {init_pid} --net --mount --uts --ipc --pid".split()
        directory = options.pop("cwd", "/tmp")
        return subprocess.Popen(
            [*enter, "env", "-C", str(directory), *map(str, command)],
            env=self.environment | dict(env),
            **options,
        )

    def run_command(self, *command: object, **options) -> str:
        process = self.popen(
            *command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
        )
        output = process.communicate()[0]
        if process.returncode:
            raise RuntimeError(f"{command[0]} failed on {self.name}:\n{output}")
        return output

    def start_service(self, log_name: str, *command: object, env: Mapping[str, str] = {}) -> None:
        """Run `command` in the background until the host is powered off."""
        with (self.disk / f"{log_name}.log").open("ab") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            self._service_processes.append(
                self.popen(*command, env=env, start_new_session=True, **streams)
            )


def _run_ip_commands(*commands: str) -> None:
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)
