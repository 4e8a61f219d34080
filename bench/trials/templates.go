package trials

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/docker/go-units"
	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/bench/report"
	"github.com/coppice/coppice/bench/rig"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/rpc"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// manyTemplates measures the space that templates from one image take, as an evaluation suite has
// one for each task. It uses a stack of its own, where nothing else is written or deleted.
func manyTemplates(outer *rig.Bench) ([]report.Comparison, error) {
	count := max(2, outer.Samples/2)
	b, err := outer.StartStack(stack.Options{Isolation: outer.Isolation})
	if err != nil {
		return nil, err
	}
	image, imageErr := b.ServeImage(20_000, 40*units.KiB)
	dir, err := b.Scratch()
	if err := errors.Join(imageErr, err); err != nil {
		return nil, err
	}
	node, bucket, err := growth(b, count, func(name string) error {
		task := make([]byte, units.MiB)
		rand.Read(task)
		return b.BuildTemplate(name, dir, map[string]string{
			"Dockerfile": "FROM " + image + "\nCOPY task /task/\nRUN sha256sum /task/task >/task/sum\n", "task": string(task),
		})
	})
	if err != nil {
		return nil, err
	}
	// Without its copies, the node is like one that did not build them.
	copies, err := filepath.Glob(b.Volume("snapshots", "*"))
	for _, copied := range copies {
		err = errors.Join(err, os.RemoveAll(copied))
	}
	if err != nil {
		return nil, err
	}
	fetched, _, err := growth(b, count, func(name string) error {
		id, err := b.Create(&v1.CreateSessionRequest{Template: name})
		if err != nil {
			return err
		}
		return errors.Join(b.Exec(id, "sha256sum", "--check", "/task/sum"), b.Remove(id))
	})
	return []report.Comparison{node.Named("templates-node"), bucket.Named("templates-bucket"), fetched.Named("templates-fetched")}, err
}

// growth compares the space that add takes for count templates with that for the first.
func growth(b *rig.Bench, count int, add func(name string) error) (node, bucket report.Comparison, err error) {
	var onNode, inBucket [3]float64
	added := 0
	for point, wanted := range []int{0, 1, count} {
		for ; added < wanted && err == nil; added++ {
			err = add(fmt.Sprint("task", added))
		}
		if err == nil {
			onNode[point], inBucket[point], err = spaceInUse(b)
		}
	}
	compare := func(mib [3]float64) report.Comparison {
		c := report.Compare("MiB", mib[2]-mib[0], "the first template", mib[1]-mib[0])
		c.Note = fmt.Sprintf("%d templates; %.1f MiB for each after the first", count, (mib[2]-mib[1])/float64(count-1))
		return c
	}
	return compare(onNode), compare(inBucket), err
}

// spaceInUse measures the node's volume and the bucket in MiB, once what was deleted has been freed.
func spaceInUse(b *rig.Bench) (node, bucket float64, _ error) {
	const settle = 5 * time.Second
	err := errors.Join(b.AwaitPool(), rpc.Sleep(b.Ctx, settle))
	for _, what := range []string{"filesystem", "subvolume", "filesystem"} {
		err = errors.Join(err, exec.CommandContext(b.Ctx, "btrfs", what, "sync", b.Volume()).Run())
	}
	var volume unix.Statfs_t
	err = errors.Join(err, unix.Statfs(b.Volume(), &volume))
	for _, size := range objects(b) {
		bucket += float64(size) / units.MiB
	}
	return float64(volume.Blocks-volume.Bfree) * float64(volume.Bsize) / units.MiB, bucket, err
}
