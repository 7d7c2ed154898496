"""TLS, and the proxies that the environment names."""

import socket
import ssl
import time
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from multiprocessing.connection import wait

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.servers.loopback import HOST, QuietHandler, free_port, serve
from wdsgen import WdsgenError
from wdsgen.runtime.threads import POLL_SECONDS, ordered_map
from wdsgen.storage.location import Location


class Echo(QuietHandler):
    """Every file holds its own path, and the login for the proxy."""

    def do_GET(self):
        body = f"{self.path.partition('?')[0]} {self.headers['Proxy-Authorization']}".encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture
def secure(tmp_path):
    """The URL of a server with a certificate of its own making, and the certificate's file."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=test")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    addresses = x509.SubjectAlternativeName([x509.IPAddress(ip_address(HOST))])
    certificate = builder.add_extension(addresses, critical=False).sign(key, hashes.SHA256())
    pem, file = serialization.Encoding.PEM, tmp_path / "server.pem"
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    file.write_bytes(private + certificate.public_bytes(pem))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(file)
    with serve(Echo, context) as port:
        yield f"https://{HOST}:{port}", str(file)


def test_https_is_read_only_with_a_trusted_certificate(secure, monkeypatch):
    url, certificate = secure
    with pytest.raises(WdsgenError, match=f"{url}/a: .*CERTIFICATE_VERIFY_FAILED.*SSL_CERT_FILE"):
        Location(f"{url}/a").read()
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    assert Location(f"{url}/a").read() == b"/a None"


def test_s3_trusts_the_certificates_that_botocore_is_told_to(secure, monkeypatch):
    url, certificate = secure
    monkeypatch.setenv("AWS_CA_BUNDLE", certificate)
    file = Location("s3://bucket/a", {"endpoint_url": url, "key": "dummy", "secret": "dummy"})
    assert file.read() == b"/bucket/a None"


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_requests_go_through_the_proxy_that_the_environment_names(monkeypatch, scheme):
    with serve(Echo) as port:
        monkeypatch.setenv("http_proxy", f"{scheme}me:dummy@{HOST}:{port}")
        assert Location(f"http://{HOST}:{port}/a").read() == b"/a None"
        monkeypatch.setenv("no_proxy", "elsewhere")
        url = f"http://{HOST}:{free_port()}/a"
        assert Location(url).read() == f"{url} Basic bWU6ZHVtbXk=".encode()


def test_https_goes_through_a_slow_proxys_tunnel_on_one_connection(secure, monkeypatch):
    (url, certificate), tunnels = secure, []

    class Tunnel(QuietHandler):
        def do_CONNECT(self):
            tunnels.append(self.path)
            with socket.create_connection((HOST, int(url.rpartition(":")[2]))) as far:
                self.send_response(200)
                self.end_headers()
                others = {far: self.connection, self.connection: far}
                while data := (ready := wait(others)[0]).recv(1 << 16):
                    time.sleep(0.7 * POLL_SECONDS)  # on the way there and on the way back
                    others[ready].sendall(data)

    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    monkeypatch.setenv("no_proxy", "elsewhere")
    with serve(Tunnel) as port:
        monkeypatch.setenv("https_proxy", f"{HOST}:{port}")
        files = [Location(f"{url}/{name}", {"read_retries": 0}) for name in "ab"]
        assert list(ordered_map(Location.read, files, threads=1, ahead=1)) == [b"/a None", b"/b None"]
    assert tunnels == [url.removeprefix("https://")]
