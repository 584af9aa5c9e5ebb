"""Tests the gateway in front of an inference server, with clients that misbehave."""

import asyncio

import pytest

from orchestrator.system.ports import HOST, is_serving
from trainers.serve import gateway

KEY = "orch-a81f"
AUTHORISED_HEADERS = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\n".encode()
COMPLETE_REQUEST = AUTHORISED_HEADERS + b"Content-Length: 2\r\n\r\n{}"
REQUEST_WITHOUT_KEY = b"GET /invocations HTTP/1.1\r\nHost: a\r\n\r\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Returns a function that sends bytes through a gateway to a server, and then runs a check."""
    monkeypatch.chdir(tmp_path)

    async def main(sent, answer, check):
        received, proxy = [], gateway.Gateway("server", KEY, "sft")

        async def serve(reader, writer):
            received.append(await reader.readuntil(b"{}"))
            writer.write(answer)
            received.append(await reader.read())

        await asyncio.start_unix_server(serve, "server")
        listener = await asyncio.start_server(proxy.connect, HOST, 0)
        await asyncio.sleep(0.05)
        reader, writer = await asyncio.open_connection(*listener.sockets[0].getsockname())
        writer.write(sent)
        await asyncio.wait_for(check(proxy, reader, writer, received), 30)

    return lambda sent, check, answer=b"": asyncio.run(main(sent, answer, check))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (REQUEST_WITHOUT_KEY, b"401"),
        (COMPLETE_REQUEST.replace(b"a81f", b"a81\xe9"), b"401"),
        (b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n", b"200"),
        (AUTHORISED_HEADERS, b""),
        (COMPLETE_REQUEST[:-1], b""),
        (b"\x16\x03\x01 no HTTP\r\n\r\n", b""),
    ],
)
def test_least_privilege_only_a_complete_request_with_the_key_counts_as_activity(run, monkeypatch, sent, status):
    monkeypatch.setattr(gateway, "CLIENT_TIMEOUT_S", 0.3)

    async def check(proxy, reader, writer, received):
        clock = asyncio.get_running_loop().time
        sent_at = clock()
        assert ((await reader.read())[9:12], received) == (status, [])
        assert clock() - sent_at < proxy.idle_s

    run(sent, check)


def test_least_privilege_a_request_pipelined_after_an_authorised_one_is_not_forwarded(run):
    async def check(proxy, reader, writer, received):
        assert (await reader.read()).count(b"HTTP/1.1 200") == 1
        await until(lambda: len(received) == 2)
        assert KEY.encode() not in received[0] and received[1] == b""

    run(COMPLETE_REQUEST + REQUEST_WITHOUT_KEY, check, b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")


@pytest.mark.parametrize("hangs_up", [True, False])
def test_a_request_counts_as_activity_until_its_client_leaves_or_its_server_has_stalled(run, monkeypatch, hangs_up):
    monkeypatch.setattr(gateway, "ANSWER_TIMEOUT_S", 600 if hangs_up else 0.5)

    async def check(proxy, reader, writer, received):
        await until(lambda: proxy.idle_s == 0)
        if hangs_up:
            writer.close()
        else:
            assert (await reader.read()).startswith(b"HTTP/1.1 502")
        await until(lambda: proxy.idle_s > 0 and len(received) == 2)

    run(COMPLETE_REQUEST, check)


def test_a_client_that_does_not_read_its_answer_does_not_count_as_activity(run):
    async def check(proxy, reader, writer, received):
        await until(lambda: received and proxy.idle_s > 0.5)

    run(COMPLETE_REQUEST, check, b"HTTP/1.1 200 OK\r\n\r\n" + bytes(30_000_000))


def test_least_privilege_a_server_with_another_key_is_not_taken_for_ours(run):
    async def check(proxy, reader, writer, received):
        port = writer.get_extra_info("peername")[1]
        assert [await asyncio.to_thread(is_serving, port, key) for key in (KEY, "another")] == [True, False]

    run(b"", check)
