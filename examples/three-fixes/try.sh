#!/bin/sh
# Tries three fixes in three forks at once, and keeps the one whose tests pass.
set -eu

box=$(coppice create)
trap 'coppice rm "$box"' EXIT
coppice exec -i "$box" -- tee mean.py >/dev/null <<'PYTHON'
def mean(values):
    """
    >>> mean([1, 2, 6])
    3.0
    """
    return sum(values) / 2
PYTHON

# try FIX leaves a fork whose tests pass with the fix, labelled so that it can be found.
try() {
	fork=$(coppice fork "$box")
	coppice exec "$fork" -- sed -i "s|/ 2|/ $1|" mean.py
	if coppice exec "$fork" -- python3 -m doctest mean.py >/dev/null; then
		coppice update "$fork" --label "fix-of=$box"
		echo "passed: $1"
	else
		coppice rm "$fork"
		echo "failed: $1"
	fi
}

results=$(mktemp -d)
try 'max(values)' >"$results/1" &
try 'len(values)' >"$results/2" &
try '(len(values) - 1)' >"$results/3" &
wait
cat "$results"/*
rm -r "$results"
echo "kept $(coppice ls -q --label "fix-of=$box")"
