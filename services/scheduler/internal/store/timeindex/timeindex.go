// Package timeindex orders records by time in a Redis sorted set, for paged lists.
//
// All scores are zero. A member is a time in hexadecimal followed by the record's id, so members
// sort by time, and the last member of a page serves as the page token.
package timeindex

import (
	"context"
	"fmt"
	"regexp"
	"strconv"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/database"
)

const (
	// MaxScanned bounds the number of records that are read for one page of a filtered list.
	MaxScanned = 2000
	// MaxPageBytes keeps a page within gRPC's default limit on the size of a message.
	MaxPageBytes = 3 << 20
)

var memberPattern = regexp.MustCompile(`^[0-9a-f]{16}[0-9a-z]+$`)

// Member returns a record's member in an index.
func Member(at time.Time, id string) string { return fmt.Sprintf("%016x%s", at.UnixMicro(), id) }

// ID returns the record's id in a member.
func ID(member string) string { return member[16:] }

// Time returns the time in a member.
func Time(member string) time.Time {
	micros, _ := strconv.ParseInt(member[:16], 16, 64)
	return time.UnixMicro(micros)
}

// Before returns up to count members that are older than a page token, newest first. An empty
// token starts from the newest.
func Before(ctx context.Context, db *database.DB, index, token string, count int) ([]string, error) {
	if token != "" && !memberPattern.MatchString(token) {
		return nil, status.Error(codes.InvalidArgument, "the page token is not one that a list returned")
	}
	return db.Before(ctx, index, token, count)
}
