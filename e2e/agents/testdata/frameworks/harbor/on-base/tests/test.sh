#!/bin/sh
served=$(curl -s --retry 20 --retry-connrefused --retry-delay 1 localhost:8000/sorted.txt | xargs)
if [ "$served" = '2 10 33' ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
