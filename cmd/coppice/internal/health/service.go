package health

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"time"

	"google.golang.org/grpc"
	grpccredentials "google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

// maxReportAge is the longest that a healthy node goes without an acknowledged report.
const maxReportAge = 10 * time.Second

// skipVerify is safe here: the service is on this host, and the check sends it no key.
func skipVerify() *tls.Config { return &tls.Config{InsecureSkipVerify: true} }

// CheckService fails unless a service is serving. It needs only the rights of that service's
// user.
func CheckService(ctx context.Context, s *stack.Stack, v *stack.Service, ids stack.Identity) error {
	ctx, cancel := context.WithTimeout(ctx, stack.CallTimeout)
	defer cancel()
	if v == stack.Redis {
		if !s.Process(v, ids, config.Default()).Serving() {
			return errors.New("redis does not answer")
		}
		return nil
	}
	conf, err := config.Read(s.PrivatePath(v, "config.yaml"))
	if err != nil {
		return err
	}
	switch v {
	case stack.Node:
		return checkNodeService(ctx, s, conf)
	case stack.Edge:
		err = checkHTTP(ctx, conf.Edge)
	case stack.Scheduler:
		var options []grpc.DialOption
		if conf.Scheduler.TLS.CertFile != "" {
			options = append(options, grpc.WithTransportCredentials(grpccredentials.NewTLS(skipVerify())))
		}
		err = checkGRPC(ctx, stack.LocalAddress(conf.Scheduler.Listen), options...)
	default:
		err = checkGRPC(ctx, s.Address(v))
	}
	if err != nil {
		return fmt.Errorf("the %s does not answer: %s", v.Name, status.Convert(err).Message())
	}
	return nil
}

func checkNodeService(ctx context.Context, s *stack.Stack, conf config.Config) error {
	conn, err := rpc.Dial(s.Address(stack.Node))
	if err != nil {
		return err
	}
	defer conn.Close()
	found, err := ownReport(ctx, nodev1.NewSandboxServiceClient(conn), time.Now().Add(-maxReportAge))
	if err != nil {
		return err
	}
	return OrDiskFull(Ready, uint64(conf.Node.MinFreeDisk))(found)
}

func checkGRPC(ctx context.Context, address string, options ...grpc.DialOption) error {
	conn, err := rpc.Dial(address, options...)
	if err != nil {
		return err
	}
	defer conn.Close()
	answer, err := grpc_health_v1.NewHealthClient(conn).Check(ctx, &grpc_health_v1.HealthCheckRequest{})
	if err == nil && answer.GetStatus() != grpc_health_v1.HealthCheckResponse_SERVING {
		return errors.New(answer.GetStatus().String())
	}
	return err
}

func checkHTTP(ctx context.Context, conf config.Edge) error {
	conf.BehindTLS = false // Connect to the edge itself, not to its proxy.
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, conf.Scheme()+"://"+stack.LocalAddress(conf.Listen)+"/health", nil)
	if err != nil {
		return err
	}
	response, err := (&http.Transport{TLSClientConfig: skipVerify()}).RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusNoContent {
		return errors.New(response.Status)
	}
	return nil
}
