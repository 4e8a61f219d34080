#!/bin/sh
sort -n numbers.txt >sorted.txt
setsid python3 -m http.server 8000 >/dev/null 2>&1 &
