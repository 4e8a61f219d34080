//go:build long

package auditqueue

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestTheLimitsOfARecord(t *testing.T) {
	longest, names := strings.Repeat("x", 512), slices.Repeat([]string{"a"}, 16)
	under, over := &coppicev1.AuditRecord{Path: longest, QueryNames: names}, &coppicev1.AuditRecord{Path: longest + "x", QueryNames: append(names, "b")}
	Bound(under)
	Bound(over)
	assert.Equal(t, []string{longest, longest[:509] + "…"}, []string{under.GetPath(), over.GetPath()})
	assert.Equal(t, [][]string{names, names}, [][]string{under.GetQueryNames(), over.GetQueryNames()})
}

func TestTheLimitsOfWaitingRecords(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := New("test", func(context.Context, *gatewayv1.AddRecordsRequest) (bool, error) {
			return false, errors.New("unavailable")
		})
		defer q.Close()
		// This counts for exactly 1 KiB.
		record := &coppicev1.AuditRecord{Time: &timestamppb.Timestamp{Seconds: 1}, Host: strings.Repeat("x", 200)}
		for proto.Size(record)+recordOverhead < units.KiB {
			record.Path += "x"
		}
		accepted := func(source int) (count int) {
			for count <= 2048 && q.Add("acme", fmt.Sprint(source), proto.CloneOf(record)) {
				count++
			}
			return count
		}
		for source := range 64 / 2 {
			assert.Equal(t, 2048, accepted(source))
		}
		assert.Zero(t, accepted(64/2))
	})
}
