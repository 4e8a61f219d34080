// Package plugins holds what the three plugin contracts share. A plugin's author uses the package
// for its kind instead: isolation, storage or vault.
package plugins

import (
	"bytes"
	"context"
	"encoding/json"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/go-plugin"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pluginv1 "github.com/coppice/coppice/proto/coppice/plugin/v1"
)

// Contract is a kind of plugin at one version.
type Contract struct {
	Kind    string
	Version int
}

// Setup is the configuration that a plugin gets at each start.
type Setup struct {
	// StateDir is the plugin's private directory, which is kept across restarts.
	StateDir string
	// SettingsJSON is the operator's settings for the plugin.
	SettingsJSON []byte
}

// Decode decodes the settings into a struct, and refuses unknown ones.
func (s Setup) Decode(settings any) error {
	decoder := json.NewDecoder(bytes.NewReader(s.SettingsJSON))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(settings); err != nil {
		return status.Errorf(codes.InvalidArgument, "settings: %v", err)
	}
	return nil
}

// Configurable is the part of a plugin that every kind has.
type Configurable interface {
	// Configure is called once, before any other method.
	Configure(ctx context.Context, setup Setup) error
}

// Handshake returns the handshake that stops a host from running a plugin of another kind.
func (c Contract) Handshake() plugin.HandshakeConfig {
	return plugin.HandshakeConfig{MagicCookieKey: "COPPICE_PLUGIN", MagicCookieValue: c.Kind}
}

// ClientSet returns the host's plugin set for go-plugin. It dispenses a *grpc.ClientConn under the
// contract's kind.
func (c Contract) ClientSet() map[int]plugin.PluginSet {
	return c.set(nil)
}

// Serve runs a plugin until its host ends it.
func (c Contract) Serve(configurable Configurable, register func(*grpc.Server)) {
	plugin.Serve(&plugin.ServeConfig{
		HandshakeConfig: c.Handshake(),
		Logger:          hclog.New(&hclog.LoggerOptions{Level: hclog.Warn}),
		GRPCServer:      newServer,
		VersionedPlugins: c.set(func(server *grpc.Server) {
			pluginv1.RegisterPluginServiceServer(server, setupServer{plugin: configurable})
			register(server)
		}),
	})
}

// Both ends of a plugin's socket use these. Large buffers save system calls, and fixed
// windows bound what waits in memory.
const (
	socketBuffer = 256 << 10
	streamWindow = 2 << 20
	connWindow   = 1 << 30
)

func newServer(options []grpc.ServerOption) *grpc.Server {
	return grpc.NewServer(append(options, grpc.ReadBufferSize(socketBuffer), grpc.WriteBufferSize(socketBuffer),
		grpc.StaticStreamWindowSize(streamWindow), grpc.StaticConnWindowSize(connWindow),
		grpc.ChainUnaryInterceptor(timeUnary), grpc.ChainStreamInterceptor(timeStream))...)
}

// DialOptions returns the options with which a host connects to a plugin.
func DialOptions() []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithReadBufferSize(socketBuffer), grpc.WithWriteBufferSize(socketBuffer),
		grpc.WithStaticStreamWindowSize(streamWindow), grpc.WithStaticConnWindowSize(connWindow),
	}
}

func (c Contract) set(register func(*grpc.Server)) map[int]plugin.PluginSet {
	return map[int]plugin.PluginSet{c.Version: {c.Kind: &grpcPlugin{register: register}}}
}

type grpcPlugin struct {
	plugin.NetRPCUnsupportedPlugin
	register func(*grpc.Server)
}

func (p *grpcPlugin) GRPCServer(_ *plugin.GRPCBroker, server *grpc.Server) error {
	p.register(server)
	return nil
}

func (p *grpcPlugin) GRPCClient(_ context.Context, _ *plugin.GRPCBroker, conn *grpc.ClientConn) (any, error) {
	return conn, nil
}

type setupServer struct {
	pluginv1.UnimplementedPluginServiceServer
	plugin Configurable
}

func (s setupServer) Configure(ctx context.Context, req *pluginv1.ConfigureRequest) (*pluginv1.ConfigureResponse, error) {
	setup := Setup{StateDir: req.GetStateDir(), SettingsJSON: req.GetSettingsJson()}
	return &pluginv1.ConfigureResponse{}, s.plugin.Configure(ctx, setup)
}
