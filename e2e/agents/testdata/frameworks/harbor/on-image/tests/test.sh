#!/bin/sh
if [ "$(cat /task/greeting.txt) $(nproc)" = 'hello from the image 1' ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
