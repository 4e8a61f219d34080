package main

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/docker/go-units"

	"github.com/coppice/coppice/e2e/docker"
)

// runscDo is gVisor's own shortest way to run a command in a new sandbox, that many at once.
func runscDo(count int) series {
	name := "runsc do true"
	if count > 1 {
		name = fmt.Sprintf("%d of %s", count, name)
	}
	return series{name, func(b *bench) (sample, error) {
		dir, err := b.scratch()
		return func() (time.Duration, error) {
			return timed(func() error {
				return together(count, count, func(int) error { return runCommand(runsc(b.ctx, dir, "do", "true")) })
			})
		}, err
	}}
}

var runcRun = series{"runc run", func(b *bench) (sample, error) {
	root, err := b.baseFiles()
	if err != nil {
		return nil, err
	}
	dir, err := b.bundle(root, "true")
	return func() (time.Duration, error) {
		cmd := exec.CommandContext(b.ctx, docker.Tool("usr/sbin/runc"), "--root", filepath.Join(dir, "runc"), "run", "--bundle", dir, "bench"+filepath.Base(dir))
		return timed(func() error { return runCommand(cmd) })
	}, err
}}

var dockerRun = series{"docker run", func(b *bench) (sample, error) {
	dir, err := b.scratch()
	if err != nil {
		return nil, err
	}
	engine, err := docker.Start(b.ctx, dir, false)
	if err != nil {
		return nil, err
	}
	b.later(engine.Close)
	_, err = engine.Run(`docker import "$TOOLS/docker/debian.tar" local-debian; sync`)
	return func() (time.Duration, error) {
		return timed(func() error {
			return runCommand(engine.Command("exec docker run --rm --pull never --network none local-debian true"))
		})
	}, err
}}

var runscExec = series{"runsc exec true", inBare(func(s bare) (time.Duration, error) { return timed(s.execTrue) })}

var runscResume = series{"runsc resume, exec", inBare(func(s bare) (time.Duration, error) {
	if err := s.do("pause"); err != nil {
		return 0, err
	}
	return timed(func() error { return s.do("resume") }, s.execTrue)
})}

var runscFork = series{"runsc checkpoint, create, restore, exec", inBare(func(s bare) (time.Duration, error) {
	child := bare{s.ctx, s.bundle, "other"}
	took, err := timed(s.checkpoint, child.create, child.restore, child.execTrue)
	return took, errors.Join(err, child.remove())
})}

var runscRestore = series{"runsc create, restore, exec", inBare(func(s bare) (time.Duration, error) {
	if err := s.checkpoint(); err != nil {
		return 0, err
	}
	child := bare{s.ctx, s.bundle, "other"}
	took, err := timed(child.create, child.restore, child.execTrue)
	return took, errors.Join(err, child.remove())
})}

func (s bare) writeLarge() error {
	cmd := s.execCommand("sh", "-c", "exec cat >"+largeFile)
	cmd.Stdin = largeSource()
	return runCommand(cmd)
}

var runscCatIn = series{"cat through runsc exec", inBare(func(s bare) (time.Duration, error) {
	took, err := timed(s.writeLarge)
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
	return series{"write and fsync " + units.BytesSize(float64(size)), func(b *bench) (sample, error) {
		return func() (time.Duration, error) { return b.writeAndSync(size) }, nil
	}}
}

func (b *bench) writeAndSync(size int) (time.Duration, error) {
	data := make([]byte, min(size, 64*units.MiB))
	rand.Read(data)
	file, err := os.Create(b.Volume("baseline"))
	if err != nil {
		return 0, err
	}
	took, err := timed(func() (err error) {
		for written := 0; written < size && err == nil; written += len(data) {
			_, err = file.Write(data)
		}
		return errors.Join(err, file.Sync())
	})
	return took, errors.Join(err, file.Close(), os.Remove(file.Name()))
}
