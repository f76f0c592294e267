"""Hosts made of network namespaces. They are wired only to each other, and share the file system."""

import os
import secrets
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

SSH_PORT = 2222
NETWORKS = {"eth0": "10.77.0", "eth1": "10.77.1"}
DECOY = "172.17.0.1"  # on every host, and first, as Docker's bridge is


def _run(*words):
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout


class Hosts(ExitStack):
    def __init__(self, count):
        super().__init__()
        self._label = f"engine-{secrets.token_hex(4)}"
        self._count = count

    def __enter__(self):
        with ExitStack() as undo:
            undo.callback(self.close)
            self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
            self._add("switch", [f"link add {name} up type bridge" for name in NETWORKS])
            for host in range(self._count):
                commands = ["link add docker0 up type bridge", f"address add {DECOY}/32 dev docker0"]
                for name in NETWORKS:
                    commands += [
                        f"link add {name} type veth peer name {name}-{host} netns {self._label}-switch"
                    ]
                    commands += [
                        f"address add {self.address(host, name)}/24 dev {name}",
                        f"link set {name} up",
                    ]
                self._add(host, commands)
                self._configure("switch", [f"link set {name}-{host} master {name} up" for name in NETWORKS])
            undo.pop_all()
        return self

    def address(self, host, interface="eth0"):
        return f"{NETWORKS[interface]}.{host + 1}"

    def on(self, host):
        """The start of a command that runs there."""
        return ["ip", "netns", "exec", f"{self._label}-{host}"]

    def run(self, host, *words):
        return _run(*self.on(host), *words)

    def bytes_sent(self, host, interface):
        return int(self.run(host, "cat", f"/sys/class/net/{interface}/statistics/tx_bytes"))

    def cut(self, host):
        """At the switch, so that packets just vanish."""
        self._configure("switch", [f"link set {name}-{host} nomaster" for name in NETWORKS])

    def limit_rate(self, rate):
        for host in range(self._count):
            self.run(
                host, *f"tc qdisc replace dev eth0 root tbf rate {rate} burst 256kb latency 20ms".split()
            )

    def start_sshd(self):
        """Returns the variables under which `ssh` leaves the user's own files alone."""
        for key in ("host_key", "identity"):
            _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / key)
        os.makedirs("/run/sshd", exist_ok=True)
        options = [f"HostKey={self.folder}/host_key", f"AuthorizedKeysFile={self.folder}/identity.pub"]
        options += [
            "StrictModes=no",
            "PidFile=none",
            "UsePAM=yes",
            f"Port={SSH_PORT}",
            "PasswordAuthentication=no",
        ]
        for host in range(self._count):
            command = ["/usr/sbin/sshd", "-D", "-f", "/dev/null", *(f"-o{option}" for option in options)]
            server = self.enter_context(subprocess.Popen([*self.on(host), *command]))
            self.callback(server.terminate)
            while f":{SSH_PORT}" not in self.run(host, "ss", "-ltn"):
                assert server.poll() is None
                time.sleep(0.02)
        wrapper = self.folder / "ssh"
        wrapper.write_text(
            f'#!/bin/sh\nexec /usr/bin/ssh -F /dev/null -o UserKnownHostsFile={self.folder}/known "$@"\n'
        )
        wrapper.chmod(0o755)
        return {"PATH": f"{self.folder}:{os.environ['PATH']}"}

    def _add(self, host, commands):
        _run("ip", "netns", "add", f"{self._label}-{host}")
        self.callback(_run, "ip", "netns", "delete", f"{self._label}-{host}")
        self._configure(host, ["link set lo up", *commands])

    def _configure(self, host, commands):
        batch = ["ip", "-netns", f"{self._label}-{host}", "-batch", "-"]
        subprocess.run(batch, input="\n".join(commands), text=True, check=True)
