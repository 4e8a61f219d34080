"""Holds random bytes, and changes 1 MiB of them whenever it is asked through a pipe."""

import mmap
import os
import pathlib
import random
import sys

MIB, PAGE = 1 << 20, 4096

size, scattered = int(sys.argv[1]), sys.argv[2] == "scattered"
memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
for _ in range(size // MIB):
    memory.write(os.urandom(MIB))
ask, done = pathlib.Path("ask"), pathlib.Path("done")
os.mkfifo(ask)
os.mkfifo(done)
pathlib.Path("ready").touch()
random.seed(0)
while True:
    ask.read_bytes()
    first = random.randrange((size - MIB) // PAGE)
    run = range(first, first + MIB // PAGE)
    for page in random.sample(range(size // PAGE), len(run)) if scattered else run:
        memory[page * PAGE : (page + 1) * PAGE] = os.urandom(PAGE)
    done.write_bytes(b"")
