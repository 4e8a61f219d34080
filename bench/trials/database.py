"""Holds an SQLite database of 200 MiB, and commits whenever it is asked through a pipe."""

import os
import pathlib
import random
import sqlite3
import sys

ROWS, ROW_SIZE, PER_COMMIT = 200_000, 1000, 10

db = sqlite3.connect("database")
db.execute("CREATE TABLE t (id INTEGER PRIMARY KEY, value BLOB)")
db.executemany("INSERT INTO t VALUES (?, ?)", ((i, os.urandom(ROW_SIZE)) for i in range(ROWS)))
db.commit()
ask, done = pathlib.Path("ask"), pathlib.Path("done")
os.mkfifo(ask)
os.mkfifo(done)
pathlib.Path("ready").touch()
random.seed(0)
while True:
    ask.read_bytes()
    for _ in range(PER_COMMIT):
        # Without an id, the row is added at the end.
        row = random.randrange(ROWS) if sys.argv[1] == "update" else None
        db.execute("REPLACE INTO t VALUES (?, ?)", (row, os.urandom(ROW_SIZE)))
    db.commit()
    done.write_bytes(b"")
