//go:build long

package main

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/testbed"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
)

func TestSessionRecordSizeLimit(t *testing.T) {
	s := newStack(t, testbed.Dir(t))
	conn, err := rpc.Dial(fmt.Sprintf("unix:%s/%d.sock", s.dir, s.hosts))
	require.NoError(t, err)
	defer conn.Close()
	put := func(size int) error {
		_, err := snapshotterv1.NewBucketRecordServiceClient(conn).PutRecord(t.Context(), &snapshotterv1.PutRecordRequest{
			Session: &snapshotterv1.SessionRef{Organisation: "acme", SessionId: ids.Session.New()}, Serial: 1, Data: make([]byte, size),
		})
		return err
	}
	// The rest of the request counts too.
	require.NoError(t, put(32*mib-100))
	requireCode(t, codes.ResourceExhausted, put(32*mib))
}
