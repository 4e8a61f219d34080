package fake

import (
	"bytes"
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/test/bufconn"

	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	"github.com/coppice/coppice/services/node/internal/sandbox"
	"github.com/coppice/coppice/services/node/internal/volume"
)

const (
	channelKind = "guest channel"
	// textBytes is the start of a disk, which ext4 does not use. A guest's text is kept there.
	textBytes = 1024
)

// Guest is a simulated guest, whose whole state is one text. A write puts the text in the
// guest's memory. The guest's flush moves it to the host's cache, and the driver's flush
// moves it from there to the disk. So a snapshot that skips either flush has an old text.
type Guest struct {
	m            *Machine
	id, diskPath string

	session       string
	frozen, ended bool
	exitDetail    string
	// changing is the driver's changing call in progress.
	changing Op

	memory, guestCache, hostCache string
	mark                          uint64

	protocol           uint32
	checkpointObstacle string
	cpuTime            time.Duration
	dirtyBytes         uint64
	outOfMemory        bool
	attachment         *attachment
}

// LastGuest returns the guest that was started last.
func (m *Machine) LastGuest() *Guest {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.guests[len(m.guests)-1]
}

// Started counts the guests that were ever started.
func (m *Machine) Started() int { return locked(m, func() int { return len(m.guests) }) }

func (m *Machine) guestLocked(id string) *Guest {
	if i := slices.IndexFunc(m.guests, func(g *Guest) bool { return g.id == id }); i >= 0 {
		return m.guests[i]
	}
	return nil
}

func locked[T any](m *Machine, read func() T) T {
	m.mu.Lock()
	defer m.mu.Unlock()
	return read()
}

// ID is the sandbox's id.
func (g *Guest) ID() string { return g.id }

// Running reports whether the guest is neither frozen nor ended.
func (g *Guest) Running() bool { return locked(g.m, func() bool { return !g.frozen && !g.ended }) }

// Frozen reports whether the driver has paused the guest.
func (g *Guest) Frozen() bool { return locked(g.m, func() bool { return g.frozen && !g.ended }) }

// Memory returns the text in the guest's memory.
func (g *Guest) Memory() string { return locked(g.m, func() string { return g.memory }) }

// Write replaces the guest's text, as a process that does not sync would.
func (g *Guest) Write(text string) { g.m.update(func() { g.memory, g.guestCache = text, text }) }

// Crash ends the guest. The driver reports detail as the cause.
func (g *Guest) Crash(detail string) { g.m.update(func() { g.ended, g.exitDetail = true, detail }) }

// RunOutOfMemory ends the guest as the host's OOM killer would.
func (g *Guest) RunOutOfMemory() { g.m.update(func() { g.ended, g.outOfMemory = true, true }) }

// UseCPU adds to the CPU time of the guest's control group.
func (g *Guest) UseCPU(d time.Duration) { g.m.update(func() { g.cpuTime += d }) }

// SetDirtyBytes sets the dirty page cache of the guest's control group.
func (g *Guest) SetDirtyBytes(bytes uint64) { g.m.update(func() { g.dirtyBytes = bytes }) }

// SetProtocol sets the version of the guest protocol that the daemon reports.
func (g *Guest) SetProtocol(version uint32) { g.m.update(func() { g.protocol = version }) }

// SetCheckpointObstacle makes the daemon report that its memory cannot be saved.
func (g *Guest) SetCheckpointObstacle(reason string) {
	g.m.update(func() { g.checkpointObstacle = reason })
}

// WriteToHost puts a text in the host's cache of the disk, as a runtime may during a checkpoint.
func (g *Guest) WriteToHost(text string) { g.m.update(func() { g.hostCache, g.mark = text, g.mark+1 }) }

// StagedDisks lists the disks of the images that are being written.
func (m *Machine) StagedDisks() []string {
	disks, _ := filepath.Glob(volume.Image(m.path("volume/staging/*")).Disk()) // The pattern is valid.
	return disks
}

// DiskText returns the text on an image's disk.
func (m *Machine) DiskText(image volume.Image) string {
	disk, err := os.ReadFile(image.Disk())
	require.NoError(m.t, err)
	return string(bytes.TrimRight(disk[:textBytes], "\x00"))
}

// MemoryText returns the text in a full snapshot's memory.
func (m *Machine) MemoryText(image volume.Image) string {
	memory, err := os.ReadFile(filepath.Join(image.Memory(), memoryFile))
	require.NoError(m.t, err)
	return string(memory)
}

func (g *Guest) flushHostCacheLocked() error {
	if g.hostCache == "" {
		return nil
	}
	disk, err := os.OpenFile(g.diskPath, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	block := make([]byte, textBytes)
	copy(block, g.hostCache)
	_, err = disk.Write(block)
	g.hostCache = ""
	return errors.Join(err, disk.Close())
}

// checkOnlyOneRunsLocked fails the test if another sandbox of the guest's session is running.
func (g *Guest) checkOnlyOneRunsLocked() {
	for _, other := range g.m.guests {
		if other != g && g.session != "" && other.session == g.session && !other.frozen && !other.ended {
			g.m.t.Errorf("two sandboxes of session %s are running", g.session)
		}
	}
}

// daemon is a fake guest daemon, and the in-memory gRPC channel to it.
type daemon struct {
	guestv1.UnimplementedControlServiceServer
	guestv1.UnimplementedWorkServiceServer
	service *service
	id      string
	server  *grpc.Server
	conn    *grpc.ClientConn
}

func (s *service) listenForGuest(path string) (_ sandbox.GuestChannel, err error) {
	// The path is RUN_DIR/ID/channel/SOCKET.
	d := &daemon{service: s, id: filepath.Base(filepath.Dir(filepath.Dir(path))), server: grpc.NewServer()}
	guestv1.RegisterControlServiceServer(d.server, d)
	guestv1.RegisterWorkServiceServer(d.server, d)
	listener := bufconn.Listen(4096)
	go func() { _ = d.server.Serve(listener) }()
	d.conn, err = grpc.NewClient("passthrough:guest", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }))
	s.setHeld(channelKind, d.id, true)
	return d, err
}

func (d *daemon) Conn(context.Context) (grpc.ClientConnInterface, func() bool, error) {
	d.service.blockIfKilled()
	return d.conn, func() bool { return false }, nil
}

func (d *daemon) Drop() {}

func (d *daemon) Close() {
	d.conn.Close()
	d.server.Stop()
	d.service.setHeld(channelKind, d.id, false)
}

// handle runs a call once the guest is running. A frozen or crashed guest does not answer.
func (d *daemon) handle(ctx context.Context, op Op, apply func(*Guest)) error {
	if err := d.service.enter(ctx, op); err != nil {
		return err
	}
	return d.service.await(ctx, func() bool {
		g := d.service.guestLocked(d.id)
		if g.frozen || g.ended {
			return false
		}
		apply(g)
		return true
	})
}

func (d *daemon) Bind(ctx context.Context, req *guestv1.BindRequest) (*guestv1.BindResponse, error) {
	response := &guestv1.BindResponse{}
	return response, d.handle(ctx, GuestBind, func(g *Guest) {
		// Every sandbox in the warm pool is bound to the same dummy session.
		if req.GetSessionId() != "coppice" {
			g.session = req.GetSessionId()
		}
		g.checkOnlyOneRunsLocked()
		response.ProtocolVersion = g.protocol
	})
}

func (d *daemon) Warm(ctx context.Context, _ *guestv1.WarmRequest) (*guestv1.WarmResponse, error) {
	return &guestv1.WarmResponse{}, d.handle(ctx, "", func(*Guest) {})
}

func (d *daemon) SetClock(ctx context.Context, _ *guestv1.SetClockRequest) (*guestv1.SetClockResponse, error) {
	return &guestv1.SetClockResponse{}, d.handle(ctx, "", func(*Guest) {})
}

func (d *daemon) Flush(ctx context.Context, req *guestv1.FlushRequest) (*guestv1.FlushResponse, error) {
	response := &guestv1.FlushResponse{}
	return response, d.handle(ctx, GuestFlush, func(g *Guest) {
		if g.guestCache != "" {
			g.hostCache, g.guestCache = g.guestCache, ""
			g.mark++
		}
		if req.GetForCheckpoint() {
			response.CheckpointObstacle = g.checkpointObstacle
		}
	})
}

// MakeDirectory stands for all of a client's calls. It writes its call id as the guest's text.
func (d *daemon) MakeDirectory(ctx context.Context, req *guestv1.MakeDirectoryRequest) (*guestv1.MakeDirectoryResponse, error) {
	return &guestv1.MakeDirectoryResponse{Created: true}, d.handle(ctx, GuestWork, func(g *Guest) {
		g.memory, g.guestCache = req.GetCallId(), req.GetCallId()
	})
}

// WriteCall returns a client's call that replaces the guest's text.
func WriteCall(text string) sandbox.GuestCall {
	return func(ctx context.Context, conn grpc.ClientConnInterface) error {
		_, err := guestv1.NewWorkServiceClient(conn).MakeDirectory(ctx, &guestv1.MakeDirectoryRequest{CallId: text})
		return err
	}
}
