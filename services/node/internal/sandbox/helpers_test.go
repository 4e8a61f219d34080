package sandbox_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/fake"
	"github.com/coppice/coppice/services/node/internal/sandbox"
	"github.com/coppice/coppice/services/node/internal/volume"
)

const (
	running = nodev1.SandboxState_SANDBOX_STATE_RUNNING
	paused  = nodev1.SandboxState_SANDBOX_STATE_PAUSED
	ended   = nodev1.SandboxState_SANDBOX_STATE_ENDED
)

var errInjected = status.Error(codes.Internal, "injected failure")

// fixture is a fake machine with one sandbox.
type fixture struct {
	*fake.Machine
	t     *testing.T
	host  *sandbox.Host
	sb    *sandbox.Sandbox
	guest *fake.Guest
}

// newEmptyFixture has no sandbox yet. It makes the test parallel.
func newEmptyFixture(t *testing.T) *fixture {
	t.Parallel()
	m := fake.NewMachine(t)
	return &fixture{Machine: m, t: t, host: m.NewHost()}
}

// newFixture has a running sandbox that is bound to a session.
func newFixture(t *testing.T) *fixture {
	f := newEmptyFixture(t)
	require.NoError(t, f.launch())
	require.NoError(t, f.bind())
	return f
}

func (f *fixture) launch() (err error) {
	f.sb, err = f.host.Launch(f.t.Context(), sandbox.Spec{Size: fake.Size(), TemplateDigest: fake.TemplateDigest, From: f.host.Volume.Template(fake.TemplateDigest)})
	if err == nil {
		f.guest = f.LastGuest()
	}
	return err
}

func (f *fixture) bind() error {
	return f.sb.Bind(f.t.Context(), &nodev1.StartSandboxRequest{Ref: &nodev1.SandboxRef{SessionId: "session", Generation: 1}, Rules: &gatewayv1.Rules{Revision: 1}})
}

func (f *fixture) pause(step uint64) error  { return f.sb.Pause(f.t.Context(), step, 0) }
func (f *fixture) resume(step uint64) error { return f.sb.Resume(f.t.Context(), step) }

// write makes a client's call that replaces the guest's text.
func (f *fixture) write(text string) error { return f.sb.Relay(f.t.Context(), fake.WriteCall(text)) }

func (f *fixture) snapshot(id string) volume.Image { return f.host.Volume.Snapshot("session", id) }

func (f *fixture) capture(id string, full bool) error {
	_, err := f.sb.Capture(f.t.Context(), f.snapshot(id), full)
	return err
}

func (f *fixture) mustCapture(id string, full bool) *nodev1.SnapshotInfo {
	f.t.Helper()
	info, err := f.sb.Capture(f.t.Context(), f.snapshot(id), full)
	require.NoError(f.t, err)
	return info
}

func (f *fixture) awaitEnd() {
	f.t.Helper()
	fake.Eventually(f.t, "the sandbox has ended", func() bool { return f.sb.State() == ended })
}

func (f *fixture) awaitEgress(attached bool) {
	f.t.Helper()
	fake.Eventually(f.t, "the egress changes", func() bool { return f.guest.Egress().Attached == attached })
}

// awaitCalls waits until the guest runs and takes calls.
func (f *fixture) awaitCalls() {
	f.t.Helper()
	fake.Eventually(f.t, "the guest takes calls", func() bool { return f.write("awake") == nil })
}

func requireCode(t *testing.T, want codes.Code, err error) {
	t.Helper()
	require.Equal(t, want, status.Code(err), "error: %v", err)
}

// forBothKinds runs a test for disk snapshots and for full snapshots.
func forBothKinds(t *testing.T, test func(t *testing.T, full bool)) {
	t.Parallel()
	t.Run("disk", func(t *testing.T) { test(t, false) })
	t.Run("full", func(t *testing.T) { test(t, true) })
}
