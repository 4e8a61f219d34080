"""Holds states that are hard to save, and checks them when a file `check` appears.

Each state is a generator, which sets it up, yields, and then checks it.
"""

import ctypes
import fcntl
import mmap
import os
import select
import shutil
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

libc = ctypes.CDLL(None)


def create(name, content=b"x"):
    fd = os.open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR)
    os.write(fd, content)
    return fd


def deleted_files():
    files = []
    for content in b"1", b"2":
        files.append(create("a", content))
        os.unlink("a")
    mapped = mmap.mmap(files[0], 1)
    mapped[0] = ord("3")
    os.mkdir("a")
    yield
    assert [os.pread(fd, 1, 0) for fd in files] == [b"3", b"2"]
    assert os.listdir() == ["a"]


def large_deleted_file():
    content = os.urandom(60 << 20)
    fd = create("a", content)
    os.unlink("a")
    yield
    assert os.pread(fd, len(content), 0) == content


def deleted_program_and_directory():
    os.makedirs("a/b")
    program = os.path.abspath(shutil.copy("/bin/sleep", "a/b"))
    child = subprocess.Popen([program, "9999"], cwd="a/b")
    shutil.rmtree("a")
    yield
    assert child.poll() is None


def deleted_hard_link():
    fd = create("a")
    os.link("a", "b")
    os.unlink("a")
    yield
    os.write(fd, b"y")
    assert Path("b").read_bytes() == b"xy"


def deleted_socket_with_a_descriptor_in_flight():
    server, caller = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
    server.bind("s")
    server.listen()
    caller.connect("s")
    fd = create("a")
    socket.send_fds(caller, [b"."], [fd])
    os.close(fd)
    os.unlink("s")
    os.unlink("a")
    yield
    _, (fd,), _, _ = socket.recv_fds(server.accept()[0], 1, 1)
    assert os.pread(fd, 1, 0) == b"x"


def deleted_pipe(path="p"):
    os.mkfifo(path)
    fd = os.open(path, os.O_RDWR)
    os.unlink(path)
    os.write(fd, b"x")
    yield
    assert os.read(fd, 1) == b"x"


def deleted_pipe_in_memory():
    yield from deleted_pipe("/dev/shm/p")


def lock_and_watch():
    fcntl.flock(create("lock"), fcntl.LOCK_EX)
    watch, in_create = libc.inotify_init(), 0x100
    assert libc.inotify_add_watch(watch, b".", in_create) > 0
    yield
    assert subprocess.run(["flock", "-n", "lock", "true"], check=False).returncode == 1
    create("new")
    assert select.select([watch], [], [], 0)[0]


def enter_new_network():
    clone_newnet, set_flags, up = 0x40000000, 0x8914, 1
    assert libc.unshare(clone_newnet) == 0
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", up))


def network_namespace():
    enter_new_network()
    a, b = socket.socketpair()
    yield
    a.send(b"x")
    assert b.recv(1) == b"x"


def connection_in_a_network_namespace():
    enter_new_network()
    server = socket.create_server(("127.0.0.1", 0))
    caller = socket.create_connection(server.getsockname())
    accepted, _ = server.accept()
    yield
    caller.send(b"x")
    accepted.settimeout(30)
    assert accepted.recv(1) == b"x"


def deleted_symbolic_link():
    os.symlink("a", "link")
    fd = os.open("link", os.O_PATH | os.O_NOFOLLOW)
    os.unlink("link")
    yield
    assert os.readlink("", dir_fd=fd) == "a"


def deleted_hard_link_to_another_directory():
    fd = create("a")
    os.mkdir("other")
    os.link("a", "other/b")
    os.unlink("a")
    yield
    os.write(fd, b"y")
    assert Path("other/b").read_bytes() == b"xy"


def replaced_file_with_a_long_name():
    fd = create("n" * 240)
    os.unlink("n" * 240)
    create("n" * 240, b"y")
    yield
    assert os.pread(fd, 1, 0) == b"x"


def deleted_sparse_file_on_a_full_disk():
    fd = create("a")
    os.ftruncate(fd, 64 << 20)
    os.unlink("a")
    disk = os.statvfs(".")
    os.posix_fallocate(create("filler"), 0, disk.f_bavail * disk.f_frsize - (16 << 20))
    yield
    assert os.pread(fd, 1, 0) == b"x"


def main(name):
    top = Path.cwd()
    (top / name).mkdir()
    os.chdir(name)
    state = globals()[name]()
    next(state)
    (top / f"{name}.ready").touch()
    while not (top / "check").exists():
        time.sleep(0.1)
    next(state, None)


main(sys.argv[1])
