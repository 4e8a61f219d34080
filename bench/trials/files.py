"""Writes files of 256 KiB that are random, and the same wherever it runs."""

import pathlib
import random
import sys

SIZE, PER_FOLDER = 256 << 10, 256

root, total = pathlib.Path(sys.argv[1]), int(sys.argv[2])
random.seed(root.name)
for number in range(total // SIZE):
    folder = root / str(number // PER_FOLDER)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / str(number)).write_bytes(random.randbytes(SIZE))
