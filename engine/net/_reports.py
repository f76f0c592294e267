"""The *line* between a rank and the launcher's process on its host.

On it a rank says which peer it has lost. Ranks that fail in consequence often exit first, and a frozen
rank never does, so without this the launcher would blame the wrong one. An elastic job also regroups over it.

A message is one datagram: a proof of the job's secret, and then a JSON object with a "kind".
"""

import hmac
import json
import secrets
import socket
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import Any

from engine._errors import PeerError
from engine._settings import SECRET_VARIABLE
from engine.net._link import GREETING, LinkError, parse_message, proof

LINE_VARIABLE = "ENGINE_LAUNCHER"  # the name of the rank's own line
Message = dict[str, Any]
_MOST_BYTES = 8192
_MOST_CHARACTERS = 500  # of an error's text
_PROOF_BYTES = 32
_SEND_SECONDS = 5.0


class _End:
    def __init__(self, secret: bytes, name: str, speaks_as: bytes, hears: bytes) -> None:
        self.name = name
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._address = f"\0engine-line-{name}"
        self._secret = proof(secret, GREETING, name.encode())
        self._speaks_as, self._hears = speaks_as, hears
        self._sender: Any = None  # of the last message that was proven

    def close(self) -> None:
        self.socket.close()

    def receive(self) -> Iterator[Message]:
        """What has arrived. Whatever lacks the proof is dropped unread."""
        with suppress(OSError):
            while True:
                packet, sender = self.socket.recvfrom(_MOST_BYTES)
                given, body = packet[:_PROOF_BYTES], packet[_PROOF_BYTES:]
                if hmac.compare_digest(given, proof(self._secret, self._hears, body)):
                    self._sender = sender
                    with suppress(LinkError):
                        yield parse_message(body)

    def _packet(self, message: Message) -> bytes:
        body = json.dumps(message).encode()
        return proof(self._secret, self._speaks_as, body) + body


class LauncherEnd(_End):
    def __init__(self, secret: bytes) -> None:
        super().__init__(secret, secrets.token_hex(16), b"launcher", b"rank")
        self.socket.bind(self._address)

    def send(self, message: Message) -> None:
        """To a rank that has spoken. If it is gone, its exit will say so."""
        if self._sender:
            with suppress(OSError):
                self.socket.sendto(self._packet(message), self._sender)


class RankEnd(_End):
    def __init__(self, environ: Mapping[str, str]) -> None:
        secret = environ.get(SECRET_VARIABLE, "").encode(errors="surrogateescape")
        super().__init__(secret, environ[LINE_VARIABLE], b"rank", b"launcher")
        try:
            self.socket.bind("")
            self.socket.connect(self._address)  # from now on, nobody else can send to it
        except OSError:
            self.close()
            raise

    def send(self, message: Message) -> None:
        with closing(self.socket.dup()) as patient:
            patient.settimeout(_SEND_SECONDS)
            patient.send(self._packet(message))


def as_report(error: BaseException | None) -> Message:
    """None takes back an earlier report."""
    lost = error.rank if isinstance(error, PeerError) else None
    return {"kind": "report", "lost": lost, "words": str(error or "").partition(";")[0][:_MOST_CHARACTERS]}


def report(environ: Mapping[str, str], error: PeerError | None) -> None:
    if LINE_VARIABLE in environ:
        with suppress(OSError), closing(RankEnd(environ)) as line:
            line.send(as_report(error))
