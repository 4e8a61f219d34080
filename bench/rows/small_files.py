"""Defines the small files of a row. As a program, writes as many as it is told, and prints the nanoseconds."""

import os
import sys
import time


def small_files(count: int) -> list[dict[str, str]]:
    """Returns files of up to 4 KiB, 50 to a directory."""
    return [{"path": f"small/{i // 50}/{i}.txt", "data": f"{i:07}\n" * (i * 37 % 512)} for i in range(count)]


def write(files: list[dict[str, str]]) -> int:
    """Does nothing that a file does not need."""
    contents = [(file["path"], file["data"].encode()) for file in files]
    directories = sorted({os.path.dirname(path) for path, _ in contents})
    began = time.perf_counter_ns()
    for directory in directories:
        os.makedirs(directory)
    for path, data in contents:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
        os.write(descriptor, data)
        os.close(descriptor)
    return time.perf_counter_ns() - began


if len(sys.argv) == 2:
    print(write(small_files(int(sys.argv[1]))))
