package sandbox

import (
	"testing"

	"github.com/stretchr/testify/require"

	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
)

func TestANewerGuestDaemonIsRefused(t *testing.T) {
	require.NoError(t, checkProtocol(&guestv1.BindResponse{ProtocolVersion: 1}))
	require.ErrorContains(t, checkProtocol(&guestv1.BindResponse{ProtocolVersion: 2}), "upgrade the node")
}
