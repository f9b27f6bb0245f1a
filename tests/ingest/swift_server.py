"""Run OpenStack Swift with its S3 API on loopback, and print the port.

usage: /usr/bin/python3 swift_server.py DIRECTORY KEY SECRET
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import eventlet
import eventlet.wsgi
from swift.common import utils, wsgi
from swift.common.http_protocol import SwiftHttpProtocol
from swift.common.ring import RingBuilder

directory, key, secret = Path(sys.argv[1]), *sys.argv[2:]
utils.eventlet_monkey_patch()
utils.HASH_PATH_PREFIX = utils.HASH_PATH_SUFFIX = b"test"
# Swift requires a memcache client, but a no-op one is sufficient.
NO_CACHE = SimpleNamespace(**dict.fromkeys(["get", "set", "delete"], lambda *_, **__: None))
(directory / "disk").mkdir(parents=True)


def start_server(server_type, filters="", settings=""):
    """Start a Swift server of `server_type`, and return its port and green thread."""
    config_path = directory / f"{server_type}.conf"
    config_path.write_text(
        f"[DEFAULT]\nswift_dir = {directory}\ndevices = {directory}\nmount_check = false\n"
        "log_level = CRITICAL\ndisable_fallocate = true\n"
        f"[pipeline:main]\npipeline = {filters} {server_type}-server\n"
        f"[app:{server_type}-server]\nuse = egg:swift#{server_type}\n{settings}"
    )
    socket = eventlet.listen(("127.0.0.1", 0))
    pipeline = wsgi.loadapp(str(config_path))

    def handle_request(environ, start_response):
        environ["swift.cache"] = NO_CACHE
        return pipeline(environ, start_response)

    options = {"protocol": SwiftHttpProtocol, "log_output": False}
    thread = eventlet.spawn(eventlet.wsgi.server, socket, handle_request, **options)
    return socket.getsockname()[1], thread


for server_type in ("account", "container", "object"):
    ring = RingBuilder(2, 1, 1)
    port, _ = start_server(server_type)
    address = {"region": 1, "zone": 1, "ip": "127.0.0.1", "port": port, "device": "disk"}
    ring.add_dev({"id": 0, "weight": 1, **address})
    ring.rebalance()
    ring.get_ring().save(str(directory / f"{server_type}.ring.gz"))

port, proxy = start_server(
    "proxy",
    "s3api tempauth",
    "account_autocreate = true\n"
    "[filter:s3api]\nuse = egg:swift#s3api\nallow_multipart_uploads = false\n"
    f"[filter:tempauth]\nuse = egg:swift#tempauth\nuser_{key.replace(':', '_')} = {secret} .admin",
)
print(port, flush=True)
proxy.wait()
