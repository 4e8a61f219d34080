package main

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/docker/go-units"

	"github.com/coppice/coppice/e2e/stack"
)

// baseline is the plain way to do something comparable, without Coppice.
type baseline struct {
	name   string
	sample sample
}

// runscDo is gVisor's own shortest way to run a command in a new sandbox. Without
// a network and control groups it is at its quickest, and changes nothing on the host.
var runscDo = baseline{"runsc do true", func(b *bench) (time.Duration, error) {
	cmd := exec.CommandContext(b.ctx, stack.Bin("runsc"),
		"--root", filepath.Join(filepath.Dir(b.DataDir), "runsc"), "--network=none", "--ignore-cgroups", "do", "true")
	return timed(func() error {
		if output, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%w: %s", err, output)
		}
		return nil
	})
}}

// syncedWrite is the least that it takes to make that many bytes durable on the node's volume.
func syncedWrite(size int) baseline {
	return baseline{"write and fsync " + units.BytesSize(float64(size)), func(b *bench) (time.Duration, error) {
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
	}}
}
