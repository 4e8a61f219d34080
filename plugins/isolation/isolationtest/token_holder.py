"""Holds a token in each kind of place that a checkpoint must save.

Each connection to the Unix socket is told the token and how many there have
been, or the places that have lost it.
"""
import mmap
import os
import pty
import socket
import traceback

token = os.urandom(8).hex().encode()


def deleted_file():
    file = open("/root/deleted", "w+b", buffering=0)
    os.unlink(file.name)
    file.write(token)
    return lambda: os.pread(file.fileno(), 99, 0)


def shared_mapping(path):
    file = open(path, "w+b")
    file.truncate(len(token))
    mapping = mmap.mmap(file.fileno(), 0)
    mapping[:] = token

    def read():
        mapping[:] = mapping[::-1]
        with open(path, "rb") as again:
            seen = again.read()
        mapping[:] = mapping[::-1]
        return seen[::-1]

    return read


def in_flight(writer, reader):
    """Keeps the token written but unread."""

    def read():
        seen = os.read(reader, 99).strip()
        os.write(writer, token + b"\n")
        return seen

    os.write(writer, token + b"\n")
    return read


def fifo():
    os.mkfifo("/root/fifo")
    both = os.open("/root/fifo", os.O_RDWR)
    return in_flight(both, both)


def connect(listener):
    client = socket.socket(listener.family)
    client.connect(listener.getsockname())
    return client.detach(), listener.accept()[0].detach()


def unlinked_socket():
    listener = socket.create_server("/root/unlinked", family=socket.AF_UNIX)
    ends = connect(listener)
    os.unlink("/root/unlinked")
    kept.append(listener)
    return in_flight(*ends)


kept = []
tcp = socket.create_server(("127.0.0.1", 8000))
places = {
    "deleted file": deleted_file(),
    "mapping on disk": shared_mapping("/root/mapped"),
    "mapping in /dev/shm": shared_mapping("/dev/shm/mapped"),
    "terminal": in_flight(*pty.openpty()),
    "pipe": in_flight(*reversed(os.pipe())),
    "named pipe": fifo(),
    "unlinked Unix socket": unlinked_socket(),
    "TCP connection": in_flight(*connect(tcp)),
    "TCP listener": lambda: in_flight(*connect(tcp))(),
}

server = socket.create_server("/root/token_holder.sock", family=socket.AF_UNIX)
open("/root/token_holder.ready", "w").close()
for count in range(1, 1000):
    with server.accept()[0] as asker:
        try:
            lost = [name for name, read in places.items() if read() != token]
        except OSError:
            lost = traceback.format_exc()
        asker.sendall(f"lost {lost}".encode() if lost else b"%s %d" % (token, count))
