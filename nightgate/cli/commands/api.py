"""Serve the REST API.

Requests need the token in NIGHTGATE_API_TOKEN, or else the one that is made in <home>/api-token.
"""

from argparse import ArgumentParser, Namespace
from importlib.util import find_spec

from nightgate.cli import options, terminal
from nightgate.core.errors import build_missing_extra_error

LOOPBACK = ("127.0.0.1", "localhost", "::1")
MAX_PORT = 65535


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--host", default=LOOPBACK[0], help="default: 127.0.0.1, this machine only")
    parser.add_argument("--port", type=int, default=8421, help="default: 8421; 0 takes a free one")


def run(arguments: Namespace) -> int:
    if not find_spec("fastapi"):
        raise build_missing_extra_error("The API", "api")
    if not arguments.host.strip() or not 0 <= arguments.port <= MAX_PORT:
        raise options.InvalidArgumentsError(
            "Give --host an address, and --port a number from 0 to 65535."
        )
    from nightgate.api.gate import Gate
    from nightgate.rest.app import run_server

    def print_address(url: str, token_source: str) -> None:
        if arguments.host not in LOOPBACK:
            terminal.print_error(
                "Other machines can connect, unencrypted. Put a TLS proxy in front."
            )
        if arguments.json:
            terminal.print_json({"url": url, "token_at": token_source})
        else:
            print(f"The API is at {url}, and its token is in {token_source}")
            print(f"It is described at {url}/openapi.json. Ctrl-C stops it.", flush=True)

    run_server(
        Gate(arguments.project, terminal.print_error), arguments.host, arguments.port, print_address
    )
    return 0
