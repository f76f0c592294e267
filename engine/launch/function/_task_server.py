"""The server in the caller of `engine.run`, from which ranks fetch the function and to which they report.

The function and its outcomes travel as pickles. They use the same authenticated links as the ranks do among
themselves, with TLS if the job has it. The server opens a network port only if ranks may be on other hosts.
"""

import base64
import json
import os
import pickle
import secrets
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import cloudpickle

from engine._errors import EngineError
from engine.net._addresses import is_loopback
from engine.net._interfaces import loopback, usable_interfaces
from engine.net._link_thread import LinkThread, raise_descriptor_limit
from engine.net._protocol import PLAIN, PROTOCOL_VERSION, LinkError, Message
from engine.net._security import Security
from engine.net._tcp_link import TcpLink

VARIABLE = "ENGINE_TASK_SERVER"  # tells the ranks where the server is
this_ranks_server: list[str] = []  # a rank moves its location here, so that its children do not inherit it
_CHUNK_BYTES = 1 << 18
_MAX_CLIENTS = 1024  # in their handshakes at one time; over TCP, a client that is dropped connects again
_TIMEOUT_SECONDS = 60.0  # the caller may be busy, and hold the GIL

Payload = tuple[Message, bytes]  # a header, and a pickle


async def _send(link: TcpLink, header: Message, data: bytes) -> None:
    starts = range(0, len(data), _CHUNK_BYTES)
    await link.send(header | {"chunks": len(starts)})
    for start in starts:
        await link.send({"chunk": base64.b64encode(data[start : start + _CHUNK_BYTES]).decode()})


async def _receive(link: TcpLink) -> Payload:
    limit = 2 * _CHUNK_BYTES  # base64 makes a chunk longer
    header = await link.receive(limit)
    chunks = [base64.b64decode((await link.receive(limit))["chunk"]) for _ in range(header["chunks"])]
    return header, b"".join(chunks)


class TaskServer:
    """Gives `task` to each rank that asks, and collects what the ranks report in `outcomes`, in order."""

    def __init__(
        self, task: Payload, allowed_interfaces: Sequence[str] | None, environ: Mapping[str, str] = os.environ
    ) -> None:
        """`allowed_interfaces` is None if all ranks are on this host, and empty if any interface will do."""
        self.outcomes: list[Payload] = []
        self.notices: deque[Payload] = deque()  # the reports that are no outcomes, for the caller to take
        self.failure: BaseException | None = None  # an error of the server's own that has failed a request
        self._task = task
        secret = secrets.token_hex(32)
        location: Message = {"version": PROTOCOL_VERSION, "secret": secret, "addresses": [], "port": 0}
        security = Security(PLAIN) if allowed_interfaces is None else Security.read(environ)
        if security.problem:
            raise ValueError(security.problem)
        raise_descriptor_limit(_MAX_CLIENTS)
        self._link_thread = thread = LinkThread(0, _MAX_CLIENTS, security, _TIMEOUT_SECONDS)
        if allowed_interfaces is None:
            self._listener = thread.listen_locally(secret.encode())
        else:
            self._listener = thread.listen("", 0)
            # The interfaces are named for the ranks' hosts, and this host may have none of them.
            usable = usable_interfaces(allowed_interfaces) or usable_interfaces()
            addresses = [each for each in usable.values() if not is_loopback(each)] or [loopback()]
            location |= {"addresses": addresses, "port": self._listener.getsockname()[1]}
        self.location = json.dumps(location)
        thread.loop.call_soon_threadsafe(thread.spawn, self._serve(secret.encode()))

    def close(self) -> None:
        self._link_thread.close()

    def take_notices(self) -> Iterator[Any]:
        while self.notices:
            yield pickle.loads(self.notices.popleft()[1])

    async def _serve(self, secret: bytes) -> None:
        with self._link_thread.failures_to(self._fail):
            try:
                await self._link_thread.serve(self._listener, secret, self._answer)
            except Exception as error:
                self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self.failure = self.failure or error
        self._listener.close()  # otherwise the ranks would wait for a greeting
        self._link_thread.shut_down_sockets()

    async def _answer(self, link: TcpLink) -> None:
        try:
            header, data = await _receive(link)
            if data:
                (self.notices if "notice" in header else self.outcomes).append((header, data))
            await _send(link, *(({}, b"") if data else self._task))
        except LinkError:
            raise
        except Exception as error:  # such as a lack of memory for a result
            self.failure = error
        link.socket.close()


def fetch_task(location: str) -> Payload:
    return _request(location, {}, b"")


def report_outcome(location: str, header: Message, data: bytes) -> None:
    _request(location, header, data)


def send_notice(location: str, value: object, environ: Mapping[str, str] = os.environ) -> None:
    _request(location, {"notice": True}, cloudpickle.dumps(value), environ)


def _request(location: str, header: Message, data: bytes, environ: Mapping[str, str] = os.environ) -> Payload:
    server = json.loads(location)
    if server.get("version") != PROTOCOL_VERSION:
        raise EngineError("engine.run was called with another version of the engine than this host has")
    secret = server["secret"].encode()

    async def request(thread: LinkThread) -> Payload:
        if endpoints := [(address, server["port"]) for address in server["addresses"]]:
            link = await thread.find_server(endpoints, secret, _TIMEOUT_SECONDS)
        else:
            link = await thread.connect_locally(secret)
        await _send(link, header, data)
        return await _receive(link)

    with closing(LinkThread(0, 1, Security.read(environ), _TIMEOUT_SECONDS)) as thread:
        try:
            return thread.run(request(thread))
        except (LinkError, OSError) as error:
            raise EngineError(f"cannot reach the process that called engine.run: {error}") from None
