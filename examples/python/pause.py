"""Pauses a sandbox through E2B's SDK, and finds its process alive afterwards.

    pip install e2b
    set -a; . /var/lib/coppice/client.env; set +a
    python examples/python/pause.py
"""

from e2b import Sandbox

sandbox = Sandbox.create()
try:
    sandbox.files.write("index.html", "still here")
    sandbox.commands.run("python3 -m http.server 8000", background=True, timeout=0).disconnect()
    sandbox.pause()

    sandbox = Sandbox.connect(sandbox.sandbox_id)
    print(sandbox.commands.run("until curl -s localhost:8000; do sleep 0.1; done").stdout)
finally:
    sandbox.kill()
