package main

import (
	"github.com/docker/go-units"

	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// row is work that is timed many times, in turn with its baselines.
type row struct {
	name  string
	scene scene
	// baselines begin with the one that ratios are of.
	baselines []series
	// p50 and p99 are the highest ratios to that one's median that will do. Zero is any.
	p50, p99 float64
	// fewer divides the number of samples.
	fewer int
}

const burst, manyForks = 50, 10

var rows = []row{
	{name: "create-warm", scene: creates(1, nil), baselines: []series{runscDo(1), runcRun, dockerRun}, p50: 0.12, p99: 0.4},
	// The pool holds none of this size.
	{name: "create-cold", scene: creates(1, &v1.Size{MemoryBytes: 513 * units.MiB}), baselines: []series{runscDo(1)}, p50: 1.5},
	{name: "create-burst", scene: creates(burst, nil), baselines: []series{runscDo(burst)}, p50: 1.2, fewer: 40},
	{name: "exec", scene: inSession(execTrue), baselines: []series{runscExec}, p50: 0.4},
	{name: "exec-paused", scene: inSession(execPaused), baselines: []series{runscResume}, p50: 0.6},
	{name: "fork", scene: inSession(forks(1, 1)), baselines: []series{runscFork}, p50: 1.15},
	{name: "rollback", scene: rollback, baselines: []series{runscFork}, p50: 1.15},
	{name: "fork-10", scene: inSession(forks(1, manyForks)), baselines: []series{{"10 single forks", inSession(forks(manyForks, 1))}}, p50: 0.6, fewer: 40},
	{name: "restore", scene: inSession(restore(false)), baselines: []series{runscRestore}, p50: 1.3},
	{name: "reconnect", scene: reconnect, baselines: []series{runscExec}, p50: 0.3, p99: 1},
	{name: "cp-in", scene: copyIn, baselines: []series{runscCatIn}, p50: 1.5, fewer: 60},
	{name: "cp-out", scene: withLargeFile(copyOut), baselines: []series{runscCatOut}, p50: 1.5, fewer: 60},
	{name: "output", scene: withLargeFile(catOut), baselines: []series{runscCatOut}, p50: 1.5, fewer: 60},
	{name: "compile", scene: compileInSession, baselines: []series{runscCompile}, p50: 1.1, fewer: 60},

	{name: "snapshot-disk", scene: inUsedSession(diskSnapshot), baselines: []series{syncedWrite(diskInUse)}, fewer: 10},
	{name: "snapshot-full", scene: inUsedSession(fullSnapshot), baselines: []series{syncedWrite(diskInUse + memoryInUse)}, fewer: 10},
	{name: "suspend", scene: inUsedSession(suspend), baselines: []series{syncedWrite(diskInUse + memoryInUse)}, fewer: 10},
	{name: "restore-fetched", scene: inUsedSession(restore(true)), baselines: []series{runscDo(1)}, fewer: 10},
}
