"""Hosts made of network namespaces. They are wired only to each other, and share the file system.

For a user who is not root, they are all inside one user namespace, in which that user appears as root.
"""

import os
import pwd
import secrets
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from support.requirements import IS_ROOT, require

UNSHARE = ["unshare"] if IS_ROOT else ["unshare", "--map-root-user"]  # the start of a command
SSH_PORT = 2222
NETWORKS = {"eth0": "10.77.0", "eth1": "10.77.1"}
DECOY = "172.17.0.1"  # on every host, and first, as Docker's bridge is


def _run(*words):
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout


class Hosts(ExitStack):
    def __init__(self, count, ipv6=False):
        """With `ipv6` they have no IPv4 address, not even on loopback."""
        super().__init__()
        self._ipv6, self._mask = ipv6, "64 nodad" if ipv6 else "24"
        self._label = f"engine-{secrets.token_hex(4)}"
        self._count = count
        self._ip = ["ip"]

    def __enter__(self):
        require("namespaces", "gloo")
        with ExitStack() as undo:
            undo.callback(self.close)
            self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
            if not IS_ROOT:
                self._ip = [*self._start_user_namespace(), "ip"]
            self._add("switch", [f"link add {name} up type bridge" for name in NETWORKS])
            for host in range(self._count):
                commands = ["link add docker0 up type bridge", f"address add {DECOY}/32 dev docker0"]
                commands = ["address delete 127.0.0.1/8 dev lo"] if self._ipv6 else commands
                for name in NETWORKS:
                    commands += [
                        f"link add {name} type veth peer name {name}-{host} netns {self._label}-switch"
                    ]
                    commands += [
                        f"address add {self.address(host, name)}/{self._mask} dev {name}",
                        f"link set {name} up",
                    ]
                self._add(host, commands)
                self._configure("switch", [f"link set {name}-{host} master {name} up" for name in NETWORKS])
            undo.pop_all()
        return self

    def address(self, host, interface="eth0"):
        return f"fd77:{interface[-1]}1::{host + 1}" if self._ipv6 else f"{NETWORKS[interface]}.{host + 1}"

    def on(self, host):
        """The start of a command that runs there."""
        return [*self._ip, "netns", "exec", f"{self._label}-{host}"]

    def run(self, host, *words):
        return _run(*self.on(host), *words)

    def bytes_sent(self, host, interface):
        return int(self.run(host, "cat", f"/sys/class/net/{interface}/statistics/tx_bytes"))

    def cut(self, host):
        """At the switch, so that packets just vanish."""
        self._configure("switch", [f"link set {name}-{host} nomaster" for name in NETWORKS])

    def limit_rate(self, rate):
        command = f"/sbin/tc qdisc replace dev eth0 root tbf rate {rate} burst 256kb latency 20ms"
        for host in range(self._count):
            self.run(host, *command.split())

    def start_sshd(self):
        """Returns the variables under which `ssh` leaves the user's own files alone."""
        require("sshd")
        for key in ("host_key", "identity"):
            _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / key)
        if IS_ROOT:
            os.makedirs("/run/sshd", exist_ok=True)
        # As root, sshd switches to a user that a user namespace lacks, so there it runs as the real user.
        as_user = [] if IS_ROOT else ["unshare", f"--map-user={os.geteuid()}", f"--map-group={os.getegid()}"]
        options = [f"HostKey={self.folder}/host_key", f"AuthorizedKeysFile={self.folder}/identity.pub"]
        options += [
            "StrictModes=no",
            "PidFile=none",
            f"UsePAM={'yes' if IS_ROOT else 'no'}",
            f"Port={SSH_PORT}",
            "PasswordAuthentication=no",
        ]
        for host in range(self._count):
            command = ["/usr/sbin/sshd", "-D", "-f", "/dev/null", *(f"-o{option}" for option in options)]
            server = self.enter_context(subprocess.Popen([*self.on(host), *as_user, *command]))
            self.callback(server.terminate)
            while f":{SSH_PORT}" not in self.run(host, "ss", "-ltn"):
                assert server.poll() is None
                time.sleep(0.02)
        wrapper = self.folder / "ssh"
        user = pwd.getpwuid(os.geteuid()).pw_name
        client = f"/usr/bin/ssh -F /dev/null -o User={user} -o UserKnownHostsFile={self.folder}/known"
        wrapper.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
        wrapper.chmod(0o755)
        return {"PATH": f"{self.folder}:{os.environ['PATH']}"}

    def _start_user_namespace(self):
        """Returns the start of a command that runs in it. It has a /run that `ip netns` can write to."""
        script = "mount -t tmpfs tmpfs /run && echo ready && exec cat"
        command = [*UNSHARE, "--mount", "--net", "sh", "-c", script]
        holder = self.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        self.callback(holder.terminate)
        assert holder.stdout.readline() == b"ready\n"
        return [
            "nsenter",
            f"--target={holder.pid}",
            "--user",
            "--mount",
            "--net",
            "--wd",
            "--preserve-credentials",
        ]

    def _add(self, host, commands):
        _run(*self._ip, "netns", "add", f"{self._label}-{host}")
        self.callback(_run, *self._ip, "netns", "delete", f"{self._label}-{host}")
        self._configure(host, ["link set lo up", *commands])

    def _configure(self, host, commands):
        batch = [*self._ip, "-netns", f"{self._label}-{host}", "-batch", "-"]
        subprocess.run(batch, input="\n".join(commands), text=True, check=True)
