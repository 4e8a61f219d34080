// Package pluginhost runs a plugin, and restarts it if it dies.
package pluginhost

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/go-plugin"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins"
	pluginv1 "github.com/coppice/coppice/proto/coppice/plugin/v1"
)

const (
	configureTimeout = time.Minute
	// exitDetectionTime is how long go-plugin may take to notice that a plugin has exited.
	exitDetectionTime = 250 * time.Millisecond
	// maxAttempts limits the retries of a call that itself crashes the plugin.
	maxAttempts = 3
)

// These hooks add telemetry for a plugin, named as KIND-NAME. They are set once, when a service
// starts.
var (
	ClientOptions = func(string) []grpc.DialOption { return nil }
	Output        = func(string) io.Writer { return os.Stderr }
)

// Plugin is a gRPC connection to a plugin. All calls in the plugin contracts are idempotent, so a
// unary call is retried if the plugin dies during it. A stream fails with Unavailable instead.
type Plugin struct {
	spec Spec

	mu      sync.Mutex
	current *process
	closed  bool
}

type process struct {
	client *plugin.Client
	conn   *grpc.ClientConn
	pid    int
}

// Start runs and configures a plugin.
func Start(spec Spec) (*Plugin, error) {
	if err := os.MkdirAll(spec.StateDir, 0o700); err != nil {
		return nil, err
	}
	current, err := launch(spec)
	if err != nil {
		return nil, fmt.Errorf("start the %s plugin %s: %w", spec.Contract.Kind, spec.Path, err)
	}
	return &Plugin{spec: spec, current: current}, nil
}

// Invoke implements grpc.ClientConnInterface.
func (p *Plugin) Invoke(ctx context.Context, method string, request, reply any, options ...grpc.CallOption) error {
	for attempt := 1; ; attempt++ {
		running, err := p.running()
		if err != nil {
			return err
		}
		err = running.conn.Invoke(ctx, method, request, reply, options...)
		if attempt == maxAttempts || !running.diedDuring(ctx, err) {
			return err
		}
	}
}

// NewStream implements grpc.ClientConnInterface.
func (p *Plugin) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, options ...grpc.CallOption) (grpc.ClientStream, error) {
	running, err := p.running()
	if err != nil {
		return nil, err
	}
	return running.conn.NewStream(ctx, desc, method, options...)
}

// PID is the id of the plugin's latest process.
func (p *Plugin) PID() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.current.pid
}

// Close ends the plugin.
func (p *Plugin) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	p.current.client.Kill()
}

func (p *Plugin) running() (*process, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return nil, status.Errorf(codes.Unavailable, "the %s plugin was stopped", p.spec.Contract.Kind)
	}
	if p.current.client.Exited() {
		p.current.client.Kill()
		next, err := launch(p.spec)
		if err != nil {
			return nil, status.Errorf(codes.Unavailable, "restart the %s plugin: %v", p.spec.Contract.Kind, err)
		}
		p.current = next
	}
	return p.current, nil
}

// diedDuring reports whether a call failed with err because the process died.
func (p *process) diedDuring(ctx context.Context, err error) bool {
	if code := status.Code(err); ctx.Err() != nil || (code != codes.Unavailable && code != codes.Canceled) {
		return false
	}
	for deadline := time.Now().Add(exitDetectionTime); !p.client.Exited() && time.Now().Before(deadline); {
		time.Sleep(5 * time.Millisecond)
	}
	return p.client.Exited()
}

func launch(spec Spec) (*process, error) {
	settings, err := json.Marshal(spec.Settings)
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(spec.Path)
	cmd.Env = append([]string{"PATH=" + os.Getenv("PATH"), "TMPDIR=" + os.TempDir()}, spec.Env...)
	// Without this, the plugin would outlive a host process that crashes.
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	name := strings.TrimPrefix(filepath.Base(spec.Path), "coppice-")
	client := plugin.NewClient(&plugin.ClientConfig{
		SecureConfig:     spec.secureConfig(),
		Cmd:              cmd,
		SkipHostEnv:      true,
		HandshakeConfig:  spec.Contract.Handshake(),
		VersionedPlugins: spec.Contract.ClientSet(),
		GRPCDialOptions:  append(plugins.DialOptions(), ClientOptions(name)...),
		AllowedProtocols: []plugin.Protocol{plugin.ProtocolGRPC},
		Logger:           hclog.New(&hclog.LoggerOptions{Name: spec.Contract.Kind, Level: hclog.Warn, Output: Output(name)}),
		Stderr:           Output(name),
		SyncStderr:       Output(name),
	})

	var conn *grpc.ClientConn
	onPermanentThread(func() { conn, err = connect(client, spec.Contract) })
	if errors.Is(err, plugin.ErrChecksumsDoNotMatch) {
		err = errors.New("it was not run, because its SHA-256 differs from the one in the setting plugins")
	}
	if err == nil {
		ctx, cancel := context.WithTimeout(context.Background(), configureTimeout)
		defer cancel()
		_, err = pluginv1.NewPluginServiceClient(conn).Configure(ctx, &pluginv1.ConfigureRequest{SettingsJson: settings, StateDir: spec.StateDir})
	}
	if err != nil {
		client.Kill()
		return nil, err
	}
	return &process{client: client, conn: conn, pid: cmd.Process.Pid}, nil
}

func connect(client *plugin.Client, contract plugins.Contract) (*grpc.ClientConn, error) {
	protocol, err := client.Client()
	if err != nil {
		return nil, err
	}
	dispensed, err := protocol.Dispense(contract.Kind)
	if err != nil {
		return nil, err
	}
	return dispensed.(*grpc.ClientConn), nil
}
