package trials

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strconv"

	"github.com/docker/go-units"

	"github.com/coppice/coppice/bench/rig"

	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/testbed/minio"
)

const fleetDisk = 16 * units.GiB

// fleet is a control host and its nodes on loopback, with a MinIO.
type fleet struct {
	*rig.Bench
	store  *minio.Server
	bucket map[string]any
}

func startFleet(b *rig.Bench) (f *fleet, err error) {
	f = &fleet{}
	if f.store, err = minio.Start(); err != nil {
		return nil, err
	}
	b.Later(f.store.Close)
	if f.bucket, err = f.store.NewBucket(); err != nil {
		return nil, err
	}
	f.Bench, err = b.StartStack(f.host(b.Isolation, "--fleet", "127.0.0.1:0"))
	return f, err
}

func (f *fleet) host(isolation string, flags ...string) stack.Options {
	return stack.Options{Isolation: isolation, Flags: flags, Settings: map[string]any{
		"snapshotter.storage": map[string]any{"name": "s3", "settings": f.bucket}, "node.pool_size": 0, "scheduler.default_size.disk": fleetDisk,
	}}
}

func (f *fleet) addNode(id string) (*stack.Stack, error) {
	token, err := f.Coppice(f.Ctx, "node", "token")
	if err != nil {
		return nil, err
	}
	node, err := stack.Start(f.host(f.Isolation, "--join", f.Config.Fleet.Listen, "--token", token, "--node-id", id))
	if err == nil {
		// Nodes go last, after the sessions on them.
		f.Last(node.Close)
	}
	return node, err
}

// added counts the objects that do adds to the bucket, and their bytes.
func (f *fleet) added(do func() error) (objects, bytes int64, err error) {
	before, beforeErr := f.store.Objects(f.bucket["bucket"].(string), "")
	err = do()
	after, afterErr := f.store.Objects(f.bucket["bucket"].(string), "")
	for key, size := range after {
		if _, old := before[key]; !old {
			objects, bytes = objects+1, bytes+size
		}
	}
	return objects, bytes, errors.Join(beforeErr, err, afterErr)
}

// peakRSS adds up the most memory that a node's snapshotter and its plugin have each held.
func (f *fleet) peakRSS(node *stack.Stack) (total int64, _ error) {
	for _, part := range []string{"snapshotter", "storage"} {
		pid, err := node.PID(f.Ctx, part)
		text, readErr := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
		if err := errors.Join(err, readErr); err != nil {
			return 0, err
		}
		kib, _ := strconv.ParseInt(string(regexp.MustCompile(`VmHWM:\s+(\d+)`).FindSubmatch(text)[1]), 10, 64)
		total += kib * units.KiB
	}
	return total, nil
}
