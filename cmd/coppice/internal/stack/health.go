package stack

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"google.golang.org/grpc"
	transport "google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

// reportAge is how old a healthy node's last answered report may be.
const reportAge = 10 * time.Second

// anyServer is enough for a check of this host's own service, which sends it no key.
func anyServer() *tls.Config { return &tls.Config{InsecureSkipVerify: true} }

// checkHealth asks a service whether it serves. It needs no more than that service's user.
func (s *stack) checkHealth(ctx context.Context, name string) error {
	v, ids, err := s.enrolled(name)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, callTime)
	defer cancel()
	if v == redis {
		if !s.program(v, ids, config.Default()).Serving() {
			return errors.New("redis does not answer")
		}
		return nil
	}
	conf, err := config.Read(s.private(v, "config.yaml"))
	if err != nil {
		return err
	}
	switch v {
	case node:
		return s.checkNodeHealth(ctx, conf)
	case edge:
		err = askHTTP(ctx, conf.Edge)
	case scheduler:
		var options []grpc.DialOption
		if conf.Scheduler.TLS.CertFile != "" {
			options = append(options, grpc.WithTransportCredentials(transport.NewTLS(anyServer())))
		}
		err = askGRPC(ctx, fromHere(conf.Scheduler.Listen), options...)
	default:
		err = askGRPC(ctx, s.address(v))
	}
	if err != nil {
		return fmt.Errorf("the %s does not answer: %s", name, status.Convert(err).Message())
	}
	return nil
}

func (s *stack) checkNodeHealth(ctx context.Context, conf config.Config) error {
	conn, err := rpc.Dial(s.address(node))
	if err != nil {
		return err
	}
	defer conn.Close()
	found, err := ownReport(ctx, nodev1.NewSandboxServiceClient(conn), time.Now().Add(-reportAge))
	if err != nil {
		return err
	}
	return orFull(isReady, uint64(conf.Node.MinFreeDisk))(found)
}

func askGRPC(ctx context.Context, address string, options ...grpc.DialOption) error {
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

func askHTTP(ctx context.Context, conf config.Edge) error {
	conf.BehindTLS = false // The proxy is not asked.
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, conf.Scheme()+"://"+fromHere(conf.Listen)+"/health", nil)
	if err != nil {
		return err
	}
	response, err := (&http.Transport{TLSClientConfig: anyServer()}).RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusNoContent {
		return errors.New(response.Status)
	}
	return nil
}

// fromHere is where this host reaches what listens at an address.
func fromHere(address string) string {
	if host, port, _ := net.SplitHostPort(address); host == "" || net.ParseIP(host).IsUnspecified() {
		return net.JoinHostPort("127.0.0.1", port)
	}
	return address
}
