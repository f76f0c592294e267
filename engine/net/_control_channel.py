"""The control channel between a rank and the launcher's process on its host.

A rank uses it to report which peer it has lost. Without that the launcher would blame the wrong rank, because
the ranks that fail in consequence often exit first, and a frozen rank never exits. The ranks of an elastic
job also get their new rank numbers over it.

Each message has a "kind", and travels as one signed datagram of `_protocol`. There is no handshake, so a rank
that is failing can report without waiting for the launcher to answer.
"""

import secrets
import socket
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import Any

from engine._errors import PeerError
from engine._settings import CHANNEL_VARIABLE, SECRET_VARIABLE
from engine.net._protocol import CLIENT, SERVER, LinkError, Message, Signer, decode_message, encode_message

_MAX_DATAGRAM_BYTES = 8192
_MAX_REASON_CHARACTERS = 500
_SEND_SECONDS = 5.0


class _End:
    def __init__(self, secret: bytes, name: str, role: bytes) -> None:
        self.name = name
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._address = f"\0engine-control-{name}"
        self._signer = Signer(secret, b"control " + name.encode(), role)
        self._sender: Any = None  # the address from which the last authentic message came

    def close(self) -> None:
        self.socket.close()

    def receive(self) -> Iterator[Message]:
        """Yields the messages that have arrived. A datagram without a valid proof is dropped unparsed."""
        with suppress(OSError):
            while True:
                datagram, sender = self.socket.recvfrom(_MAX_DATAGRAM_BYTES)
                with suppress(LinkError):
                    data = self._signer.verify(datagram)
                    self._sender = sender
                    yield decode_message(data)


class LauncherEnd(_End):
    def __init__(self, secret: bytes) -> None:
        super().__init__(secret, secrets.token_hex(16), SERVER)
        self.socket.bind(self._address)

    def send(self, message: Message) -> None:
        """This reaches only a rank that has sent something. If the rank is gone, its exit will show that."""
        if self._sender:
            with suppress(OSError):
                self.socket.sendto(self._signer.sign(encode_message(message)), self._sender)


class RankEnd(_End):
    def __init__(self, environ: Mapping[str, str]) -> None:
        secret = environ.get(SECRET_VARIABLE, "").encode(errors="surrogateescape")
        super().__init__(secret, environ[CHANNEL_VARIABLE], CLIENT)
        try:
            self.socket.bind("")
            self.socket.connect(self._address)  # from now on, nobody else can send to this socket
        except OSError:
            self.close()
            raise

    def send(self, message: Message) -> None:
        with closing(self.socket.dup()) as blocking:
            blocking.settimeout(_SEND_SECONDS)
            blocking.send(self._signer.sign(encode_message(message)))


def as_report(error: BaseException | None) -> Message:
    """The message that tells the launcher of an error. With None, it withdraws an earlier report."""
    lost = error.rank if isinstance(error, PeerError) else None
    reason = str(error or "").partition(";")[0][:_MAX_REASON_CHARACTERS]
    return {"kind": "report", "lost": lost, "reason": reason}


def report(environ: Mapping[str, str], error: PeerError | None) -> None:
    if CHANNEL_VARIABLE in environ:
        with suppress(OSError), closing(RankEnd(environ)) as channel:
            channel.send(as_report(error))
