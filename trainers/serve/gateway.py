"""An HTTP proxy that lets only the holder of an API key reach an inference server, and tracks the server's idle time.

Only a complete request with the key counts as use of the server. Every wait on a client or on the server has a timeout.
"""

import asyncio
import hmac
import json
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from http import HTTPStatus

import h11

from orchestrator.messages.errors import InputError
from orchestrator.system.ports import CHALLENGE_HEADER, HEALTH_PATH, PROOF_HEADER, proof_of_key
from orchestrator.system.threads import in_background
from trainers.serve.images import RequestImages

MAX_BODY_BYTES = 64_000_000
CLIENT_TIMEOUT_S = 60.0  # A client has this long to send its request, and to take each piece of the answer.
ANSWER_TIMEOUT_S = 600.0  # The server has this long for each piece of its answer. OpenAI's client waits as long.
_NO_IMAGES = RequestImages("the model reads only text")
_READ_BYTES = 1 << 16
_DROPPED_HEADERS = (b"authorization", b"connection", b"content-length", b"expect", b"transfer-encoding", b"upgrade")

Headers = Sequence[tuple[bytes, bytes]]


class _Peer:
    """One end of an HTTP connection."""

    def __init__(self, http: h11.Connection, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.http, self.reader, self._writer = http, reader, writer

    async def receive(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.reader.read(_READ_BYTES))
        return event

    async def send(self, *events: h11.Event) -> None:
        for event in events:
            self._writer.write(self.http.send(event) or b"")
        await asyncio.wait_for(self._writer.drain(), CLIENT_TIMEOUT_S)


class Gateway:
    """The proxy. Each connection carries only one request, so that every request's key is checked."""

    def __init__(self, socket_path: str, key: str, model: str, images: RequestImages = _NO_IMAGES) -> None:
        self._socket_path, self._key, self._model, self._images = socket_path, key, model, images
        self._used_at, self._answers_awaited = time.monotonic(), 0

    @property
    def idle_s(self) -> float:
        return 0.0 if self._answers_awaited else time.monotonic() - self._used_at

    async def connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Handles one client's connection."""
        client = _Peer(h11.Connection(h11.SERVER), reader, writer)
        # Cancellation is suppressed, since asyncio would otherwise log a traceback for each open connection at
        # shutdown.
        with closing(writer), suppress(OSError, h11.ProtocolError, asyncio.CancelledError):
            async with asyncio.timeout(CLIENT_TIMEOUT_S):
                admitted = await self._admit(client)
            if admitted:
                request, body = admitted
                try:
                    body = await asyncio.wrap_future(in_background(self._rewritten, request, body))
                except InputError as error:
                    await _refuse(client, HTTPStatus.BAD_REQUEST, str(error))
                else:
                    await self._answer(client, request, body)

    def _rewritten(self, request: h11.Request, body: bytes) -> bytes:
        """Returns the body with its images checked. Raises InputError if the model cannot be given them.

        It also names the model in a request that names none, which vLLM would otherwise answer without the adapter.
        """
        with suppress(ValueError, RecursionError):
            if isinstance(fields := json.loads(body), dict) and fields:
                is_unnamed = request.target.startswith(b"/v1/") and not fields.get("model")
                if self._images.rewrite(fields) or is_unnamed:
                    return json.dumps(fields | ({"model": self._model} if is_unnamed else {})).encode()
        return body

    async def _admit(self, client: _Peer) -> tuple[h11.Request, bytes] | None:
        """Returns the request and its body, or None if the gateway has answered it: a health check or a refusal."""
        if not isinstance(request := await client.receive(), h11.Request):
            return None
        headers = dict(request.headers)
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        if request.target == HEALTH_PATH.encode():
            proof = proof_of_key(self._key, headers.get(CHALLENGE_HEADER.encode(), b""))
            await _reply(client, HTTPStatus.OK, {"status": "ok"}, [(PROOF_HEADER.encode(), proof.encode())])
        elif scheme.lower() != b"bearer" or not hmac.compare_digest(key.strip(), self._key.encode()):
            await _refuse(client, HTTPStatus.UNAUTHORIZED, "Send the API key that `orch serve` printed.")
        elif (body := await _read_body(client)) is None:
            await _refuse(client, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"The limit is {MAX_BODY_BYTES:,} bytes.")
        elif request.method == b"GET" and request.target.partition(b"?")[0].rstrip(b"/") == b"/v1/models":
            # The servers would also list an adapter's base, or every model in this computer's cache.
            listed = {"id": self._model, "object": "model", "created": int(time.time()), "owned_by": "orch"}
            await _reply(client, HTTPStatus.OK, {"object": "list", "data": [listed]}, [])
        else:
            return request, body
        return None

    async def _answer(self, client: _Peer, request: h11.Request, body: bytes) -> None:
        """Forwards the request until it is answered. If the client hangs up, the server's work on it is cancelled."""
        tasks = [asyncio.create_task(self._forward(client, request, body)), asyncio.create_task(_drain(client))]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _forward(self, client: _Peer, request: h11.Request, body: bytes) -> None:
        try:
            reader, writer = await asyncio.open_unix_connection(self._socket_path)
            with closing(writer):
                server = _Peer(h11.Connection(h11.CLIENT), reader, writer)
                headers = [*_forwarded_headers(request.headers), (b"content-length", b"%d" % len(body))]
                head = replace(request, headers=headers, http_version=b"1.1")  # type: ignore[arg-type]
                await server.send(head, h11.Data(body), h11.EndOfMessage())
                await self._pass_answer(server, client)
        except (OSError, h11.ProtocolError):
            if client.http.our_state is h11.SEND_RESPONSE:
                await _refuse(client, HTTPStatus.BAD_GATEWAY, "The inference server gave no answer.")

    async def _pass_answer(self, server: _Peer, client: _Peer) -> None:
        while client.http.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
            self._answers_awaited += 1
            try:
                event = await asyncio.wait_for(server.receive(), ANSWER_TIMEOUT_S)
            finally:
                self._answers_awaited, self._used_at = self._answers_awaited - 1, time.monotonic()
            if isinstance(event, h11.Response):
                headers = _forwarded_headers(event.headers)
                await client.send(h11.Response(status_code=event.status_code, headers=headers, reason=event.reason))
            elif isinstance(event, h11.Data | h11.EndOfMessage):
                await client.send(event)
            elif not isinstance(event, h11.InformationalResponse):
                raise ConnectionResetError


def _forwarded_headers(headers: Headers) -> list[tuple[bytes, bytes]]:
    """Returns the headers to forward, which always close the connection after one exchange."""
    return [*(header for header in headers if header[0] not in _DROPPED_HEADERS), (b"connection", b"close")]


async def _read_body(client: _Peer) -> bytes | None:
    """Returns None if the body is too large."""
    if client.http.they_are_waiting_for_100_continue:
        await client.send(h11.InformationalResponse(status_code=HTTPStatus.CONTINUE, headers=[]))
    body = bytearray()
    while isinstance(event := await client.receive(), h11.Data):
        body += event.data
        if len(body) > MAX_BODY_BYTES:
            return None
    return bytes(body)


async def _drain(client: _Peer) -> None:
    """Discards the client's input, and returns when the client hangs up."""
    while await client.reader.read(_READ_BYTES):
        pass


async def _refuse(client: _Peer, status: HTTPStatus, message: str) -> None:
    """Sends an error in OpenAI's format, and then reads the rest of the request.

    Closing with unread input would reset the connection, and the client would lose the error.
    """
    challenge = [(b"www-authenticate", b"Bearer")] if status == HTTPStatus.UNAUTHORIZED else []
    await _reply(client, status, {"error": {"message": message, "type": status.name.lower()}}, challenge)
    while client.http.their_state is h11.SEND_BODY:
        await client.receive()


async def _reply(client: _Peer, status: HTTPStatus, document: object, headers: Headers) -> None:
    body = json.dumps(document).encode()
    headers = [
        *_forwarded_headers(headers),
        (b"content-type", b"application/json"),
        (b"content-length", b"%d" % len(body)),
    ]
    await client.send(h11.Response(status_code=status, headers=headers, reason=status.phrase.encode()))
    with suppress(h11.LocalProtocolError):  # The answer to HEAD has no body.
        await client.send(h11.Data(body), h11.EndOfMessage())
