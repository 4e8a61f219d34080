"""For each line of input, starts the program in the arguments and prints the nanoseconds until it has exited."""

import subprocess
import sys
import time

for _ in sys.stdin:
    # The guest daemon is still answering the call that brought the line.
    time.sleep(0.002)
    began = time.perf_counter_ns()
    subprocess.run(sys.argv[1:], check=True)
    print(time.perf_counter_ns() - began, flush=True)
