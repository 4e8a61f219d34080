package rows

import (
	"errors"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/docker/go-units"

	"github.com/coppice/coppice/bench/rig"

	"github.com/coppice/coppice/e2e/docker"
)

// runscDo is gVisor's own shortest way to run a command in a new sandbox, that many at once.
func runscDo(count int) series {
	name := "runsc do true"
	if count > 1 {
		name = fmt.Sprintf("%d of %s", count, name)
	}
	return series{name, func(b *rig.Bench) (sample, error) {
		dir, err := b.Scratch()
		return func() (time.Duration, error) {
			return rig.Timed(func() error {
				return rig.Together(count, count, func(int) error { return runCommand(runsc(b.Ctx, dir, "do", "true")) })
			})
		}, err
	}}
}

var runcRun = series{"runc run", func(b *rig.Bench) (sample, error) {
	root, err := baseFiles(b)
	if err != nil {
		return nil, err
	}
	dir, err := bundle(b, root, "true")
	return func() (time.Duration, error) {
		cmd := exec.CommandContext(b.Ctx, docker.Tool("usr/sbin/runc"), "--root", filepath.Join(dir, "runc"), "run", "--bundle", dir, "bench"+filepath.Base(dir))
		return rig.Timed(func() error { return runCommand(cmd) })
	}, err
}}

var dockerRun = series{"docker run", func(b *rig.Bench) (sample, error) {
	dir, err := b.Scratch()
	if err != nil {
		return nil, err
	}
	engine, err := docker.Start(b.Ctx, dir, false)
	if err != nil {
		return nil, err
	}
	b.Later(engine.Close)
	_, err = engine.Run(`docker import "$TOOLS/docker/debian.tar" local-debian; sync`)
	return func() (time.Duration, error) {
		return rig.Timed(func() error {
			return runCommand(engine.Command("exec docker run --rm --pull never --network none local-debian true"))
		})
	}, err
}}

var runscExec = series{"runsc exec true", inBare(func(s bare) (time.Duration, error) { return rig.Timed(s.execTrue) })}

var runscResume = series{"runsc resume, exec", inBare(func(s bare) (time.Duration, error) {
	if err := s.do("pause"); err != nil {
		return 0, err
	}
	return rig.Timed(func() error { return s.do("resume") }, s.execTrue)
})}

var runscFork = series{"runsc checkpoint, create, restore, exec", inBare(func(s bare) (time.Duration, error) {
	child := bare{s.ctx, s.bundle, "other"}
	took, err := rig.Timed(s.checkpoint, child.create, child.restore, child.execTrue)
	return took, errors.Join(err, child.remove())
})}

var runscRestore = series{"runsc create, restore, exec", inBare(func(s bare) (time.Duration, error) {
	if err := s.checkpoint(); err != nil {
		return 0, err
	}
	child := bare{s.ctx, s.bundle, "other"}
	took, err := rig.Timed(child.create, child.restore, child.execTrue)
	return took, errors.Join(err, child.remove())
})}

func (s bare) writeLarge() error {
	cmd := s.execCommand("sh", "-c", "exec cat >"+largeFile)
	cmd.Stdin = largeSource()
	return runCommand(cmd)
}

var runscCatIn = series{"cat through runsc exec", inBare(func(s bare) (time.Duration, error) {
	took, err := rig.Timed(s.writeLarge)
	return took, errors.Join(err, s.exec("rm", largeFile))
})}

var runscCatOut = series{"cat through runsc exec", inBare(func(s bare) (time.Duration, error) {
	if s.exec("test", "-e", largeFile) != nil {
		if err := errors.Join(s.writeLarge(), s.exec("sync", largeFile)); err != nil {
			return 0, err
		}
	}
	return timedLargeRead(func(w io.Writer) error {
		cmd := s.execCommand("cat", largeFile)
		cmd.Stdout = w
		return runCommand(cmd)
	})
})}

// syncedWrite is the floor: the time to write and sync that many bytes on the node's volume.
func syncedWrite(size int) series {
	return series{"write and fsync " + units.BytesSize(float64(size)), func(b *rig.Bench) (sample, error) {
		return func() (time.Duration, error) { return b.WriteAndSync(size) }, nil
	}}
}
