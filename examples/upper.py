#!/usr/bin/env python3
"""A service that upper-cases text, and its client, with only the standard library.

    upper.py serve
    upper.py call HOST TEXT
"""

import os
import socket
import sys
from typing import BinaryIO

SOCKET = os.environ.get("MINIMALT_SOCKET", "/run/minimalt/api.sock")


def request(line: str, data: bytes = b"") -> tuple[socket.socket, BinaryIO, str]:
    """Sends the line, and data that rides in the first packet. Waits for the OK."""
    api = socket.socket(socket.AF_UNIX)
    api.connect(SOCKET)
    api.sendall(line.encode() + b"\n" + data)
    reader = api.makefile("rb")
    answer = reader.readline().decode().strip()
    if not answer.startswith("OK"):
        sys.exit(answer or "the daemon went away")
    return api, reader, answer


def serve() -> None:
    offer, _, _ = request("LISTEN upper allow=anyone")
    print("serving", flush=True)
    with offer:
        while True:
            api, reader, caller = request("ACCEPT upper")
            print(caller, flush=True)
            with api, reader:
                api.sendall(reader.read().upper())


def call(host: str, text: str) -> None:
    api, reader, _ = request(f"CONNECT {host} upper", text.encode())
    with api, reader:
        api.shutdown(socket.SHUT_WR)
        print(reader.read().decode())


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["serve"]:
            serve()
        case ["call", host, text]:
            call(host, text)
        case _:
            sys.exit(__doc__)
