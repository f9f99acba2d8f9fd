"""The reward command that stands for a Python function: it passes a batch to the process that called `train`.

Usage: _relay.py SOCKET NAME. It is run as a script and imports little, since it starts for every batch.
"""

import os
import socket
import sys


def main(address: str, name: str) -> None:
    batch = sys.stdin.buffer.read()
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            # A socket's path may have only about 100 bytes.
            os.chdir(os.path.dirname(address))
            connection.connect(os.path.basename(address))
            connection.sendall(name.encode() + b"\n" + batch)
            connection.shutdown(socket.SHUT_WR)
            verdict, _, reply = connection.makefile("rb").read().partition(b"\n")
    except OSError:
        verdict, reply = b"", b""
    if verdict != b"ok":
        sys.exit(reply.decode() or f"{name} is a function of a Python call that has ended; pass it to `train` again")
    sys.stdout.buffer.write(reply)


if __name__ == "__main__":
    main(*sys.argv[1:])
