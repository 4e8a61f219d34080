//go:build long

package process

import (
	"fmt"
	"strings"
	"testing"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/guest/internal/stream"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// books is a table of commands that were never run.
func books() *Table {
	return &Table{streams: stream.NewPool(stream.DefaultLimits, func() bool { return true }), byID: map[string]*Process{}, live: map[*Process]bool{}}
}

func (t *Table) enter(command *coppicev1.Command) *Process {
	p := &Process{id: fmt.Sprint(t.count), command: command, Output: t.streams.NewOutput()}
	t.add(p)
	return p
}

func ofSize(t *testing.T, size int) *coppicev1.Command {
	command := &coppicev1.Command{Args: []string{strings.Repeat("x", size)}}
	command.Args[0] = command.Args[0][proto.Size(command)-size:]
	require.Equal(t, size, proto.Size(command))
	return command
}

func TestTheLimitOfLiveCommands(t *testing.T) {
	table := books()
	for range 1023 {
		table.enter(nil)
	}
	_, err := table.Start("next", &coppicev1.Command{}, Defaults{}, false)
	assert.ErrorContains(t, err, "the command is empty", "there is room, so it is looked at")
	table.enter(nil)
	_, err = table.Start("next", &coppicev1.Command{}, Defaults{}, false)
	assert.Equal(t, codes.ResourceExhausted, status.Code(err))
	assert.ErrorContains(t, err, "1024 commands")
}

func TestTheLimitOfRememberedCommands(t *testing.T) {
	table := books()
	find := func(id string) codes.Code {
		_, err := table.Get(id)
		return status.Code(err)
	}
	table.enter(nil)
	for range 4096 {
		delete(table.live, table.enter(nil))
	}
	assert.Equal(t, codes.OK, find("1"))
	table.enter(nil)
	assert.Equal(t, []codes.Code{codes.OK, codes.NotFound, codes.OK}, []codes.Code{find("0"), find("1"), find("2")})
}

func TestTheLimitsOfLargeCommands(t *testing.T) {
	assert.NoError(t, check(ofSize(t, units.MiB+128*units.KiB)))
	assert.ErrorContains(t, check(ofSize(t, units.MiB+128*units.KiB+1)), "more than 1 MiB")

	table, large := books(), ofSize(t, units.MiB)
	first, second := table.enter(large), table.enter(large)
	for range 6 {
		table.enter(large)
	}
	table.enter(ofSize(t, 2*units.KiB))
	assert.True(t, first.command == large)
	table.enter(ofSize(t, 2*units.KiB+1))
	assert.Less(t, proto.Size(first.command), units.KiB)
	assert.True(t, second.command == large)
}
