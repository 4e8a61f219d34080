package main

import (
	"github.com/docker/go-units"

	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// row is work that is timed many times, in turn with its baselines.
type row struct {
	name  string
	setup setup
	// Ratios are relative to the first of the baselines.
	baselines []series
	// p50 and p99 are the highest acceptable ratios to that baseline's median. Zero means no target.
	p50, p99 float64
	// fewer divides the number of samples.
	fewer int
}

const burst, manyForks = 50, 10

var rows = []row{
	{name: "create-warm", setup: creates(1, nil), baselines: []series{runscDo(1), runcRun, dockerRun}, p50: 0.12, p99: 0.4},
	// The pool holds none of this size.
	{name: "create-cold", setup: creates(1, &v1.Size{MemoryBytes: 513 * units.MiB}), baselines: []series{runscDo(1)}, p50: 1.5},
	{name: "create-burst", setup: creates(burst, nil), baselines: []series{runscDo(burst)}, p50: 1.2, fewer: 40},
	{name: "exec", setup: inSession(execTrue), baselines: []series{runscExec}, p50: 0.4},
	{name: "exec-paused", setup: inSession(execPaused), baselines: []series{runscResume}, p50: 0.6},
	{name: "fork", setup: inSession(forks(1, 1)), baselines: []series{runscFork}, p50: 1.15},
	{name: "rollback", setup: rollback, baselines: []series{runscFork}, p50: 1.15},
	{name: "fork-10", setup: inSession(forks(1, manyForks)), baselines: []series{{"10 single forks", inSession(forks(manyForks, 1))}}, p50: 0.6, fewer: 40},
	{name: "restore", setup: inSession(restore(false)), baselines: []series{runscRestore}, p50: 1.3},
	{name: "reconnect", setup: reconnect, baselines: []series{runscExec}, p50: 0.3, p99: 1},
	{name: "cp-in", setup: copyIn, baselines: []series{runscCatIn}, p50: 1.5, fewer: 60},
	{name: "cp-out", setup: withLargeFile(copyOut), baselines: []series{runscCatOut}, p50: 1.5, fewer: 60},
	{name: "output", setup: withLargeFile(catOut), baselines: []series{runscCatOut}, p50: 1.5, fewer: 60},
	{name: "compile", setup: compileInSession, baselines: []series{runscCompile}, p50: 1.1, fewer: 60},

	{name: "snapshot-disk", setup: inUsedSession(diskSnapshot), baselines: []series{syncedWrite(diskInUse)}, fewer: 10},
	{name: "snapshot-full", setup: inUsedSession(fullSnapshot), baselines: []series{syncedWrite(diskInUse + memoryInUse)}, fewer: 10},
	{name: "suspend", setup: inUsedSession(suspend), baselines: []series{syncedWrite(diskInUse + memoryInUse)}, fewer: 10},
	{name: "restore-fetched", setup: inUsedSession(restore(true)), baselines: []series{runscDo(1)}, fewer: 10},
}
