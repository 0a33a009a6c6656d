"""Gateways, proxies and private certificate authorities."""

import ssl
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from ipaddress import ip_address

import pytest
import trio
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from retinue import generate
from tests.models.protocols.every import model_of
from tests.support.server import serve


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A self-signed certificate for 127.0.0.1, and its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False
        )
        .sign(key, hashes.SHA256())
    )
    path = tmp_path_factory.mktemp("tls") / "server.pem"
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    path.write_bytes(certificate.public_bytes(Encoding.PEM) + private)
    return path


@asynccontextmanager
async def tls_before(server, pem, tunnels=None):
    """A port that adds TLS to `server`. Given a list of `tunnels`, it wants a CONNECT first."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)

    async def copy(source, sink):
        with suppress(trio.BrokenResourceError):
            async for data in source:
                await sink.send_all(data)

    async def relay(stream):
        if tunnels is not None:
            tunnels.append((await stream.receive_some()).decode())
            await stream.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
        outer = trio.SSLStream(stream, context, server_side=True, https_compatible=True)
        inner = await trio.open_tcp_stream("127.0.0.1", server.port)
        async with inner, trio.open_nursery() as nursery:
            nursery.start_soon(copy, inner, outer)
            await copy(outer, inner)
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        [listener] = await nursery.start(partial(trio.serve_tcp, relay, 0, host="127.0.0.1"))
        yield listener.socket.getsockname()[1]
        nursery.cancel_scope.cancel()


async def test_custom_headers_join_and_replace_ours(protocol):
    headers = {"X-Team": "blue", "User-Agent": "shop"}
    async with serve(protocol.says("Hello")) as server:
        await generate(model_of(protocol, server.url, api_key="the-key", headers=headers), "Hi")
    sent = server.requests[0].headers
    assert (sent["x-team"], sent["user-agent"]) == ("blue", "shop")
    assert any(value.endswith("the-key") for value in sent.values())


async def test_plain_requests_go_through_the_proxy(protocol):
    async with serve(protocol.says("Proxied")) as proxy, serve(None) as server:
        result = await generate(model_of(protocol, server.url, proxy=proxy.url), "Hi")
    assert (result.response, server.requests) == ("Proxied", [])


async def test_a_private_certificate_is_trusted_only_with_its_bundle(protocol, pem):
    async with serve(protocol.says("Hello")) as server, tls_before(server, pem) as port:
        url = f"https://127.0.0.1:{port}"
        refused = await generate(model_of(protocol, url), "Hi")
        trusted = await generate(model_of(protocol, url, ca_bundle=pem), "Hi")
    assert "CERTIFICATE_VERIFY_FAILED" in refused.error.message
    assert (trusted.response, len(server.requests)) == ("Hello", 1)


async def test_https_is_tunnelled_so_that_the_proxy_sees_no_key(protocol, pem):
    tunnels = []
    async with serve(protocol.says("Hello")) as server, tls_before(server, pem, tunnels) as port:
        options = {"proxy": f"http://127.0.0.1:{port}", "ca_bundle": pem, "api_key": "the-key"}
        result = await generate(
            model_of(protocol, f"https://127.0.0.1:{server.port}", **options), "Hi"
        )
    [tunnel] = tunnels
    assert result.response == "Hello"
    assert tunnel.startswith(f"CONNECT 127.0.0.1:{server.port} ")
    assert "the-key" not in tunnel
