"""Creates a sandbox with E2B's SDK and prints its id. Then runs and times the code on each line of input."""

import json
import sys
import time

from e2b import Sandbox

sandbox = Sandbox.create(timeout=3600)
names: dict[str, object] = {"Sandbox": Sandbox, "sandbox": sandbox}
try:
    print(sandbox.sandbox_id, flush=True)
    for line in sys.stdin:
        code = compile(json.loads(line), "<bench>", "exec")
        began = time.perf_counter_ns()
        exec(code, names)  # noqa: S102  The benchmark sends the code that it times.
        print(time.perf_counter_ns() - began, flush=True)
finally:
    sandbox.kill()
