import os
import socket
from textwrap import dedent

import httpx
import pytest

from nightgate.flows.orchestration.workarounds import bypass_proxy_for_loopback, check_health


def test_proxy_bypass_is_restored_on_exit(monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "intranet")
    with bypass_proxy_for_loopback():
        assert os.environ["no_proxy"] == "intranet,127.0.0.1"
    assert os.environ["no_proxy"] == "intranet"


def test_health_check_bypasses_client_retries():
    class RetryingClient(httpx.Client):
        def send(self, request):
            pytest.fail("The retrying `send` was called.")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        client = RetryingClient(base_url=url, trust_env=False)
        with client, pytest.raises(httpx.TimeoutException):
            check_health(client, 0.01)


def test_event_authentication_sends_password_to_loopback_only(shell, tmp_path):
    script = """
        from prefect._internal import websockets
        from prefect.events import clients
        from nightgate.flows.orchestration.workarounds import enable_event_authentication
        websockets.websocket_connect = lambda uri, **options: print(options)
        enable_event_authentication()
        clients.websocket_connect("ws://127.0.0.1:1/api/events/in")
        clients.websocket_connect("ws://other.invalid/api/events/in")
    """
    result = shell.run(tmp_path, ["python", "-c", dedent(script)], PREFECT_API_AUTH_STRING="a:b")
    assert result.stdout == "{'additional_headers': {'Authorization': 'Basic YTpi'}}\n{}\n"
