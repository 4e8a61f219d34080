"""Commits updates of random rows to an SQLite database of 200 MiB, for ever."""

import os
import pathlib
import random
import sqlite3
import time

ROWS, ROW_SIZE = 200_000, 1000

db = sqlite3.connect("database")
db.execute("CREATE TABLE t (id INTEGER PRIMARY KEY, value BLOB)")
db.executemany("INSERT INTO t VALUES (?, ?)", ((i, os.urandom(ROW_SIZE)) for i in range(ROWS)))
db.commit()
pathlib.Path("ready").touch()
while True:
    updates = [(os.urandom(ROW_SIZE), random.randrange(ROWS)) for _ in range(10)]
    db.executemany("UPDATE t SET value = ? WHERE id = ?", updates)
    db.commit()
    time.sleep(0.005)
