package trials

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os/exec"
	"time"

	"github.com/docker/go-units"
	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/bench/report"
	"github.com/coppice/coppice/bench/rig"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/rpc"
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
	build := func(i int) error {
		task := make([]byte, units.MiB)
		rand.Read(task)
		return b.BuildTemplate(fmt.Sprint("task", i), dir, map[string]string{
			"Dockerfile": "FROM " + image + "\nCOPY task /task/\nRUN sha256sum /task/task >/task/sum\n", "task": string(task),
		})
	}
	// These are the space in use before the first template, after it, and after the last.
	var node, bucket [3]float64
	for point, built := 0, 0; point < len(node) && err == nil; point++ {
		for ; built < []int{0, 1, count}[point] && err == nil; built++ {
			err = build(built)
		}
		if err == nil {
			node[point], bucket[point], err = spaceInUse(b)
		}
	}
	compare := func(name string, mib [3]float64) report.Comparison {
		c := report.Compare("MiB", mib[2]-mib[0], "the first template", mib[1]-mib[0]).Named(name)
		c.Note = fmt.Sprintf("%d templates; %.1f MiB for each after the first", count, (mib[2]-mib[1])/float64(count-1))
		return c
	}
	return []report.Comparison{compare("templates-node", node), compare("templates-bucket", bucket)}, err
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
