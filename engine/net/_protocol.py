"""The one protocol by which the processes of a job prove to each other that they know its secret.

Every connection starts with the same handshake, whether it joins two ranks, a rank and the caller of
`engine.run`, or two hosts that probe their interfaces:

    server -> client   greeting       the protocol's version, and a nonce
    client -> server   response       a nonce, the client's rank and mode, and a proof
    server -> client   confirmation   the server's mode, and a proof

A proof is an HMAC of the sender's role and of everything sent so far, including the rank that the client
means to reach. The mode says whether that end uses TLS. If both do, each proves the secret once more over the
TLS session's key, so that nobody can sit between two sessions. The three messages have fixed sizes, and
nothing in them is interpreted before its proof is checked, so only a process of the job can cause an error.

After the handshake, a message is one JSON object of limited size. A datagram belongs to no connection, so
each one carries a proof of its own.

This module does no I/O. `_unix_link`, `_tcp_link` and `_control_channel` move its bytes over their sockets.
"""

import hmac
import json
import secrets
import struct
from typing import Any

# It covers everything that processes exchange: these messages, announcements and the shared memory's layout.
PROTOCOL_VERSION = 12
BANNER = b"engine protocol %d\n" % PROTOCOL_VERSION
CLIENT, SERVER = b"client", b"server"
PLAIN, TLS, BROKEN = b"p", b"t", b"b"  # the modes; BROKEN means that TLS is wanted and cannot be used

NONCE_BYTES = PROOF_BYTES = 32
_RESPONSE = struct.Struct(f"!{NONCE_BYTES}sIc")
RESPONSE_BYTES = _RESPONSE.size + PROOF_BYTES
CONFIRMATION_BYTES = len(PLAIN) + PROOF_BYTES
MAX_MESSAGE_BYTES = 1 << 16
# A server keeps this many unauthenticated connections, and one more for each rank. Then it drops the oldest.
MAX_UNAUTHENTICATED = 64

Message = dict[str, Any]


class LinkError(Exception):
    """The other end has gone, or does not belong to this job."""


class SecurityError(LinkError):
    """The other end belongs to this job, but TLS does not allow a link with it."""


def derive_secret(secret: bytes, label: bytes) -> bytes:
    """A secret for one purpose, which reveals nothing of the original or of those for other labels."""
    return hmac.digest(secret, label, "sha256")


def abstract_address(secret: bytes) -> bytes:
    """The name of a job's Unix socket. It needs no port, leaves no file, and does not reveal the secret."""
    return b"\0engine-" + derive_secret(secret, b"address").hex()[:32].encode()


def encode_message(message: Message) -> bytes:
    return json.dumps(message).encode()


def check_length(length: int, limit: int = MAX_MESSAGE_BYTES) -> None:
    if length > limit:
        raise LinkError("it sent an oversized message")


def decode_message(data: bytes) -> Message:
    try:
        return dict(json.loads(data))
    except (TypeError, ValueError, RecursionError):
        raise LinkError("it sent a malformed message") from None


def check_banner(banner: bytes) -> None:
    if banner != BANNER:
        raise LinkError("it is not the engine, or it is another version")


class Signer:
    """Makes the proofs of one end, and checks those of the other.

    A proof holds only for one version, `channel` and role. So it cannot be replayed on another kind of
    socket, or reflected back to its sender.
    """

    def __init__(self, secret: bytes, channel: bytes, role: bytes) -> None:
        self._key = derive_secret(secret, BANNER + channel)
        self._role, self._peer_role = role, SERVER if role == CLIENT else CLIENT

    def sign(self, data: bytes, context: bytes = b"") -> bytes:
        """Returns `data` with a proof after it. The proof also covers `context`, which both ends know."""
        return data + self._proof(self._role, context + data)

    def verify(self, signed: bytes, context: bytes = b"") -> bytes:
        """Returns the data that the other end has signed, or raises LinkError."""
        data, proof = signed[:-PROOF_BYTES], signed[-PROOF_BYTES:]
        if not hmac.compare_digest(proof, self._proof(self._peer_role, context + data)):
            raise LinkError("it does not know the job's secret")
        return data

    def _proof(self, role: bytes, data: bytes) -> bytes:
        return hmac.digest(self._key, role + data, "sha256")


class Handshake:
    """One end's state in the handshake.

    The server calls `greet` and then `confirm`, and the client calls `respond` and then `finish`. Each step
    takes what the other end has sent and returns what to send next, or raises LinkError.
    """

    def __init__(
        self, secret: bytes, channel: bytes, role: bytes, rank: int = 0, mode: bytes = PLAIN
    ) -> None:
        self.is_complete = False
        self.peer_rank = -1
        self.peer_mode = b""
        self._signer = Signer(secret, channel, role)
        self._rank, self._mode = rank, mode
        self._nonce = secrets.token_bytes(NONCE_BYTES)
        self._transcript = b""

    def greet(self) -> bytes:
        self._transcript = self._nonce + self._rank.to_bytes(4, "big")
        return BANNER + self._nonce

    def respond(self, greeting: bytes, peer_rank: int = 0) -> bytes:
        check_banner(greeting[:-NONCE_BYTES])
        self.peer_rank = peer_rank
        self._transcript = greeting[-NONCE_BYTES:] + peer_rank.to_bytes(4, "big")
        return self._sign(_RESPONSE.pack(self._nonce, self._rank, self._mode))

    def confirm(self, response: bytes) -> bytes:
        _, self.peer_rank, self.peer_mode = _RESPONSE.unpack(self._verify(response, RESPONSE_BYTES))
        return self._sign(self._mode)

    def finish(self, confirmation: bytes) -> None:
        self.peer_mode = self._verify(confirmation, CONFIRMATION_BYTES)

    def prove_tls_session(self, session_key: bytes) -> bytes:
        return self._signer.sign(b"", self._transcript + session_key)

    def verify_tls_session(self, proof: bytes, session_key: bytes) -> None:
        self._signer.verify(proof, self._transcript + session_key)

    def _sign(self, data: bytes) -> bytes:
        signed = self._signer.sign(data, self._transcript)
        self._transcript += data
        return signed

    def _verify(self, signed: bytes, size: int) -> bytes:
        if len(signed) != size:
            raise LinkError("it sent a malformed message")
        data = self._signer.verify(signed, self._transcript)
        self._transcript += data
        self.is_complete = True
        return data
