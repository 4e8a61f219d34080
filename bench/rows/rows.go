// Package rows times short work many times, in turn with its baselines.
package rows

import (
	"github.com/docker/go-units"

	"github.com/coppice/coppice/bench/rig"

	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Row is work that is timed many times, in turn with its baselines.
type Row struct {
	Name  string
	setup setup
	// Ratios are relative to the first of the baselines.
	baselines []series
	// p50 and p99 are the highest acceptable ratios to that baseline's median. Zero means no target.
	p50, p99 float64
	// fewer divides the number of samples.
	fewer int
	// defaultPool gives the row a stack of its own, whose pool follows demand.
	defaultPool bool
}

const burst, manyForks = 50, 10

// All lists the rows in the order that they are measured.
var All = []Row{
	{Name: "create-warm", setup: creates(1, nil), baselines: []series{runscDo(1), runcRun, dockerRun}, p50: 0.25, p99: 0.5},
	{Name: "create-template", setup: createsFromTemplate, baselines: []series{runscDo(1)}, p50: 0.25, p99: 0.5, defaultPool: true},
	{Name: "fork-again", setup: forksOfOneSnapshot, baselines: []series{runscDo(1)}, p50: 0.3, defaultPool: true},
	// The pool holds none of this size.
	{Name: "create-cold", setup: creates(1, &v1.Size{MemoryBytes: 513 * units.MiB}), baselines: []series{runscDo(1), runscRestore}, p50: 1.2},
	{Name: "create-burst", setup: creates(burst, nil), baselines: []series{runscDo(burst)}, p50: 1.2, fewer: 40},
	{Name: "exec", setup: inSession(execTrue), baselines: []series{spawnedInside("true"), runscExec}, p50: 1.4},
	// The SDK runs every command in a login shell.
	{Name: "exec-e2b", setup: inSDK(`sandbox.commands.run("true")`), baselines: []series{spawnedInside("/bin/bash", "-l", "-c", "true")}, p50: 1.2},
	{Name: "exec-paused", setup: inSession(execPaused), baselines: []series{runscResume}, p50: 0.6},
	{Name: "fork", setup: inSession(forks(1, 1)), baselines: []series{runscFork}, p50: 1, defaultPool: true},
	{Name: "rollback", setup: rollback, baselines: []series{runscFork}, p50: 1, defaultPool: true},
	{Name: "fork-10", setup: inSession(forks(1, manyForks)), baselines: []series{{"10 single forks", inSession(forks(manyForks, 1))}}, p50: 0.6, fewer: 40},
	{Name: "restore", setup: inSession(restore(false)), baselines: []series{runscRestore}, p50: 0.9, defaultPool: true},
	{Name: "reconnect", setup: reconnect, baselines: []series{runscExec}, p50: 0.3, p99: 1},
	{Name: "cp-in", setup: copyIn, baselines: []series{runscCatIn}, p50: 1.5, fewer: 60},
	{Name: "cp-out", setup: withLargeFile(copyOut), baselines: []series{runscCatOut}, p50: 1.5, fewer: 60},
	{Name: "output", setup: withLargeFile(catOut), baselines: []series{runscCatOut}, p50: 1.5, fewer: 60},
	{Name: "write-files", setup: writeFilesInSDK, baselines: []series{writtenInside(filesBySDK)}, p50: 3, fewer: 10},
	{Name: "cp-files", setup: copySmallFiles, baselines: []series{writtenInside(filesByCopy)}, p50: 3, fewer: 40},
	{Name: "import", setup: theImage.imported, baselines: []series{{"tar -xzf", theImage.untarred}}, p50: 2, fewer: 60},
	{Name: "compile", setup: compileInSession, baselines: []series{runscCompile}, p50: 1.1, fewer: 60},
	{Name: "rebuild", setup: rebuilds(0), baselines: []series{runscDo(1)}, p50: 30, fewer: 10},
	{Name: "rebuild-large", setup: rebuilds(50_000), baselines: []series{runscDo(1)}, p50: 30, fewer: 10},
	{Name: "rebuild-e2b", setup: rebuildsInSDK, baselines: []series{runscDo(1)}, p50: 30, fewer: 10},

	{Name: "snapshot-disk", setup: inUsedSession((*rig.Bench).DiskSnapshot), baselines: []series{syncedWrite(diskInUse)}, fewer: 10},
	{Name: "snapshot-full", setup: inUsedSession((*rig.Bench).FullSnapshot), baselines: []series{syncedWrite(diskInUse + memoryInUse)}, fewer: 10},
	{Name: "suspend", setup: inUsedSession((*rig.Bench).Suspend), baselines: []series{syncedWrite(diskInUse + memoryInUse)}, fewer: 10},
	{Name: "restore-fetched", setup: inUsedSession(restore(true)), baselines: []series{runscDo(1)}, fewer: 10},
}
