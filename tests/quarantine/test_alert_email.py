"""E-mail routes verify the server's certificate, against an SMTP server on loopback."""

import ssl
import subprocess
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from threading import Thread

import pytest

from nightgate.quarantine.alerts.delivery import Route, send_test_alert


@pytest.fixture(scope="module")
def certificate_path(tmp_path_factory):
    """A self-signed certificate for `localhost`, with its key in the same file."""
    path = tmp_path_factory.mktemp("tls") / "server.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout -"
    names = "-subj /CN=localhost -addext subjectAltName=DNS:localhost"
    result = subprocess.run(f"{command} {names}".split(), capture_output=True, check=True)
    path.write_bytes(result.stdout)
    return path


@pytest.fixture(params=["starttls", "ssl"])
def smtp_server(request, certificate_path):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate_path)
    replies = {b"EHLO": b"250-test\r\n250-STARTTLS\r\n250 AUTH PLAIN", b"AUTH": b"235 ok"}
    replies |= {b"STAR": b"220 ok", b"DATA": b"354 ok", b"QUIT": b"221 ok"}

    class Handler(BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                if request.param == "starttls":
                    self.request.sendall(b"220 test\r\n")
                    self.handle_commands(self.request)
                with context.wrap_socket(self.request, server_side=True) as connection:
                    if request.param == "ssl":
                        connection.sendall(b"220 test\r\n")
                    self.handle_commands(connection)

        def handle_commands(self, connection):
            """Reply to each command, until STARTTLS or the end of the stream."""
            with connection.makefile("rb") as stream:
                for line in stream:
                    verb = line[:4].upper()
                    server.transcript += line
                    connection.sendall(replies.get(verb, b"250 ok") + b"\r\n")
                    if verb == b"STAR":
                        return
                    if verb == b"DATA":
                        server.transcript += b"".join(iter(stream.readline, b".\r\n"))
                        connection.sendall(b"250 ok\r\n")

    server = ThreadingTCPServer(("127.0.0.1", 0), Handler)
    server.transcript, server.mode = b"", request.param
    Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def send_email(server, host="localhost", options=""):
    url = (
        f"mailtos://user:secret@{host}:{server.server_address[1]}"
        f"?mode={server.mode}&from=gate@example.org&to=team@example.org{options}"
    )
    return send_test_alert([Route(url=url)])


def test_email_rejects_untrusted_certificate(smtp_server):
    [problem] = send_email(smtp_server)
    assert "certificate that failed verification (self-signed certificate)" in problem
    assert b"AUTH" not in smtp_server.transcript


def test_email_rejects_other_hostname(smtp_server, certificate_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate_path))
    assert "mismatch" in send_email(smtp_server, host="127.0.0.1")[0]


def test_email_accepts_trusted_certificate(smtp_server, certificate_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate_path))
    assert send_email(smtp_server) == []
    assert b"AUTH PLAIN" in smtp_server.transcript
    assert b"<team@example.org>" in smtp_server.transcript
    assert b"Subject: " in smtp_server.transcript


def test_email_skips_verification_on_request(smtp_server):
    assert send_email(smtp_server, options="&verify=no") == []
    assert b"Subject: " in smtp_server.transcript
