"""For each line of input, starts the program in the arguments and prints the nanoseconds until it has exited."""

import os
import sys
import time

for _ in sys.stdin:
    # The guest daemon is still answering the call that brought the line.
    time.sleep(0.002)
    began = time.perf_counter_ns()
    _, status = os.waitpid(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
    took = time.perf_counter_ns() - began
    if status != 0:
        sys.exit(f"{sys.argv[1:]} ended with status {status}")
    print(took, flush=True)
