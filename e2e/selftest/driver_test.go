//go:build long

package selftest

import (
	"context"
	"os"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/coppice/coppice/internal/pluginhost"
	"github.com/coppice/coppice/plugins/isolation"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

// realDriver is the variable that makes this test program a faulty driver, and names the real one.
const realDriver = "REAL_DRIVER"

func TestMain(m *testing.M) {
	if os.Getenv(realDriver) == "" {
		os.Exit(m.Run())
	}
	driver := &neverPauses{}
	isolation.Contract.Serve(driver, driver.register)
}

// neverPauses passes every call on to a real driver, except that it answers Pause without pausing.
type neverPauses struct{ real *pluginhost.Plugin }

func (d *neverPauses) Configure(_ context.Context, setup isolation.Setup) (err error) {
	d.real, err = pluginhost.Start(pluginhost.Spec{Contract: isolation.Contract, Path: os.Getenv(realDriver), StateDir: setup.StateDir})
	return err
}

func (d *neverPauses) register(server *grpc.Server) {
	contract := isolationv1.IsolationService_ServiceDesc
	service := grpc.ServiceDesc{ServiceName: contract.ServiceName}
	for _, method := range contract.Methods {
		service.Methods = append(service.Methods, grpc.MethodDesc{
			MethodName: method.MethodName,
			Handler: func(_ any, ctx context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
				// An empty message keeps any other's fields, as unknown ones.
				request, response := &emptypb.Empty{}, &emptypb.Empty{}
				if err := decode(request); err != nil || method.MethodName == "Pause" {
					return response, err
				}
				return response, d.real.Invoke(ctx, "/"+service.ServiceName+"/"+method.MethodName, request, response)
			},
		})
	}
	server.RegisterService(&service, nil)
}
