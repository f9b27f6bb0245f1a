"""The password of the project's own Prefect servers."""

import json

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from nightgate.core.errors import UsageError
from nightgate.core.secret_files import read_or_create_secret
from nightgate.flows.orchestration.prefect_home import PrefectHome
from nightgate.flows.orchestration.prefect_server import SELF_AUTHENTICATING_PATHS


def test_server_rejects_clients_without_password(tmp_path):
    with PrefectHome(tmp_path).open_server() as server:
        client = httpx.Client(base_url=server.api_url, timeout=120, trust_env=False)
        credentials = tuple(server.password.split(":"))
        variable = {"name": "already", "value": 1}
        client.post("variables/", json=variable, auth=credentials).raise_for_status()
        path = "variables/name/already"
        assert client.get(path, auth=credentials).json()["value"] == 1
        assert client.get(path).status_code == 401
        assert client.get(path, auth=("nightgate", "wrong")).status_code == 401
        assert client.get("admin/version", headers={"Host": "127.0.0.1/health?"}).status_code == 401

        address = server.address.replace("http", "ws")
        with pytest.raises(InvalidStatus, match="403"):
            connect(f"{address}/api/events/in", proxy=None)
        for path in SELF_AUTHENTICATING_PATHS:
            with connect(address + path, subprotocols=["prefect"], proxy=None) as websocket:
                websocket.send(json.dumps({"type": "auth", "token": None}))
                with pytest.raises(ConnectionClosed, match="1008"):
                    websocket.recv(timeout=60)


def test_secret_is_stable_and_owner_only(tmp_path):
    file = tmp_path / "secret"
    secret = read_or_create_secret(file, "user:")
    assert secret.startswith("user:") and len(secret) > 40
    assert read_or_create_secret(file) == secret
    assert file.stat().st_mode & 0o777 == 0o600


def test_secret_is_regenerated_when_file_is_empty(tmp_path):
    (tmp_path / "secret").touch(0o600)
    assert len(read_or_create_secret(tmp_path / "secret")) > 40


def test_secret_is_rejected_when_group_readable(tmp_path):
    file = tmp_path / "secret"
    read_or_create_secret(file)
    file.chmod(0o640)
    with pytest.raises(UsageError, match="Other users can read"):
        read_or_create_secret(file)
