package trials

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/docker/go-units"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/bench/rig"

	"github.com/coppice/coppice/bench/report"
	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/mtls"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/templatename"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	fewNodes, manyNodes = 10, 1000
	// reportEvery is a real node's.
	reportEvery = 2 * time.Second
)

// amongManyNodes times creates on a real control host as its simulated fleet grows.
func amongManyNodes(b *rig.Bench) (_ []report.Comparison, err error) {
	f, err := startFleet(b)
	if err != nil {
		return nil, err
	}
	token, err := f.Coppice(f.Ctx, "node", "token")
	if err != nil {
		return nil, err
	}
	dir, err := f.Scratch()
	ctx, cancel := context.WithCancel(f.Ctx)
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()

	var times [2][]time.Duration
	joined := 0
	for i, count := range []int{fewNodes, manyNodes} {
		for ; joined < count && err == nil; joined++ {
			node := &simulatedNode{id: fmt.Sprint("node-", joined)}
			err = node.join(ctx, f.Config.Fleet.Listen, token, dir, &running)
		}
		if err == nil {
			err = f.awaitNodes(count)
		}
		times[i] = make([]time.Duration, b.Samples)
		for n := 0; n < b.Samples && err == nil; n++ {
			// The samples are spread over several rounds of reports and of the reconciler.
			if err = rpc.Sleep(ctx, 50*time.Millisecond); err == nil {
				times[i][n], err = f.CreateAndRun(1, nil)
			}
		}
	}
	if err != nil {
		return nil, err
	}
	c := report.CompareMedians(times[1], "with 10 nodes", times[0]).Within(2)
	c.Note = fmt.Sprintf("p99 %.1f against %.1f", report.Percentile(times[1], 99), report.Percentile(times[0], 99))
	return []report.Comparison{c}, f.awaitNodes(manyNodes)
}

func (f *fleet) awaitNodes(count int) error {
	return stack.Eventually(f.Ctx, time.Minute, func() error {
		nodes, err := client.Collect(f.ListNodes(f.Ctx, nil))
		for _, node := range nodes {
			if !node.GetReady() {
				return fmt.Errorf("node %s is not ready: %s", node.GetId(), node.GetProblem())
			}
		}
		if err == nil && len(nodes) != count {
			err = fmt.Errorf("%d of %d nodes have reported", len(nodes), count)
		}
		return err
	})
}

// simulatedNode joins, reports and answers as a real one does, and runs nothing.
type simulatedNode struct {
	nodev1.UnimplementedSandboxServiceServer
	guestv1.UnimplementedWorkServiceServer
	id string
	// sandboxes holds a *nodev1.Sandbox by its session's id.
	sandboxes sync.Map
}

var simulatedBase = &nodev1.Template{Digest: fmt.Sprintf("%064x", 1), CreateTime: timestamppb.Now()}

func (n *simulatedNode) join(ctx context.Context, control, token, dir string, running *sync.WaitGroup) error {
	joined, err := mtls.Join(ctx, []string{control}, token, mtls.Identity{Node: n.id, Enrolment: rand.Text()})
	path := filepath.Join(dir, n.id)
	if err := errors.Join(err, os.WriteFile(path, joined.Certificates[mtls.Node], 0o600)); err != nil {
		return err
	}
	certificate, err := mtls.Load(path)
	if err != nil {
		return err
	}
	conn, err := certificate.Dial(mtls.Identity{Role: mtls.Scheduler}, control)
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	server := rpc.NewServer(certificate.ServeOnly(mtls.Scheduler))
	nodev1.RegisterSandboxServiceServer(server, n)
	guestv1.RegisterWorkServiceServer(server, n)
	running.Go(func() { _ = rpc.Serve(ctx, server, listener) })
	running.Go(func() {
		defer conn.Close()
		for wait := time.Duration(0); rpc.Sleep(ctx, wait) == nil; wait = reportEvery {
			report := n.report(listener.Addr().String())
			if !joined.HasBase {
				report.Templates = map[string]*nodev1.Template{templatename.Base: simulatedBase}
			}
			_, _ = nodev1.NewFleetServiceClient(conn).Report(ctx, report) // One that is not heard is not ready.
		}
	})
	return nil
}

func (n *simulatedNode) report(address string) *nodev1.ReportRequest {
	size := &v1.Size{Cpus: 64, MemoryBytes: 256 * units.GiB, DiskBytes: units.TiB}
	usual := &v1.Size{Cpus: 2, MemoryBytes: 512 * units.MiB, DiskBytes: fleetDisk}
	report := &nodev1.ReportRequest{Status: &nodev1.NodeStatus{
		Node:    &v1.Node{Id: n.id, Isolation: "simulated", Capacity: size, Limit: size, TemplateDigests: []string{simulatedBase.GetDigest()}},
		Address: address, Pools: []*nodev1.WarmPool{{TemplateDigest: simulatedBase.GetDigest(), Size: usual, Count: rig.PoolSize}},
	}}
	for _, sandbox := range n.sandboxes.Range {
		report.Sandboxes = append(report.Sandboxes, sandbox.(*nodev1.Sandbox))
	}
	return report
}

func (n *simulatedNode) StartSandbox(_ context.Context, req *nodev1.StartSandboxRequest) (*nodev1.StartSandboxResponse, error) {
	n.sandboxes.Store(req.GetRef().GetSessionId(), &nodev1.Sandbox{Ref: req.GetRef(), State: nodev1.SandboxState_SANDBOX_STATE_RUNNING, RulesRevision: req.GetRules().GetRevision()})
	return &nodev1.StartSandboxResponse{}, nil
}

func (n *simulatedNode) GetSandbox(_ context.Context, req *nodev1.GetSandboxRequest) (*nodev1.GetSandboxResponse, error) {
	sandbox, _ := n.sandboxes.Load(req.GetRef().GetSessionId())
	found, _ := sandbox.(*nodev1.Sandbox)
	return &nodev1.GetSandboxResponse{Sandbox: found}, nil
}

func (n *simulatedNode) DestroySandbox(_ context.Context, req *nodev1.DestroySandboxRequest) (*nodev1.DestroySandboxResponse, error) {
	n.sandboxes.Delete(req.GetRef().GetSessionId())
	return &nodev1.DestroySandboxResponse{}, nil
}

func (*simulatedNode) DeleteSnapshots(context.Context, *nodev1.DeleteSnapshotsRequest) (*nodev1.DeleteSnapshotsResponse, error) {
	return &nodev1.DeleteSnapshotsResponse{}, nil
}

func (*simulatedNode) ReadOutput(_ *guestv1.ReadOutputRequest, stream guestv1.WorkService_ReadOutputServer) error {
	return stream.Send(&guestv1.ReadOutputResponse{Output: &v1.Output{Cursor: &v1.Cursor{}, Step: &v1.Output_Exit{Exit: &v1.Exit{}}}})
}
