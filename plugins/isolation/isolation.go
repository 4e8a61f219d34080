// Package isolation is the contract of isolation drivers. The calls are described
// in proto/coppice/isolation/v1, and package isolationtest checks a driver.
package isolation

import (
	"context"

	"google.golang.org/grpc"

	"github.com/coppice/coppice/plugins"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

// Contract names this kind of plugin and its version.
var Contract = plugins.Contract{Kind: "isolation", Version: 1}

// Setup is the configuration that a driver gets at each start.
type Setup = plugins.Setup

// Step records a part of a call in the host's trace, from now until end is called.
func Step(ctx context.Context, name string) (end func()) { return plugins.Step(ctx, name) }

// Driver is an isolation driver.
type Driver interface {
	plugins.Configurable
	isolationv1.IsolationServiceServer
}

// Serve is a driver's main function.
func Serve(driver Driver) {
	Contract.Serve(driver, func(server *grpc.Server) {
		isolationv1.RegisterIsolationServiceServer(server, driver)
	})
}
