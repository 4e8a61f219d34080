package server

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/internal/uptime"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/sandbox"
)

func TestAStartThatACutLinkHeldUpIsRefusedUnderTheNextLease(t *testing.T) {
	s := &Server{host: &sandbox.Host{Leased: true}}
	report := func(lease time.Duration) *nodev1.StartSandboxRequest {
		sent := uptime.Now()
		s.lease.renew(sent, nil, &nodev1.ReportResponse{Lease: durationpb.New(lease)})
		return &nodev1.StartSandboxRequest{NodeUptime: durationpb.New(sent)}
	}
	late, timely := report(0), report(time.Hour)
	report(time.Hour)

	_, err := s.start(t.Context(), late)
	require.ErrorContains(t, err, "has not heard from a scheduler")
	require.NoError(t, s.checkLease(askedAt(timely)))
	require.NoError(t, s.checkLease(askedAt(&nodev1.StartSandboxRequest{})), "an older scheduler sends no uptime")
}
