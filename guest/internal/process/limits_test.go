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

// newEmptyTable returns a table that records commands without running them.
func newEmptyTable() *Table {
	return &Table{streams: stream.NewPool(stream.DefaultLimits, func() bool { return true }), byID: map[string]*Process{}, live: map[*Process]bool{}}
}

func (t *Table) addCommand(command *coppicev1.Command) *Process {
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

func TestLiveCommandLimit(t *testing.T) {
	table := newEmptyTable()
	for range 1023 {
		table.addCommand(nil)
	}
	_, err := table.Start("next", &coppicev1.Command{}, Defaults{}, false)
	assert.ErrorContains(t, err, "the command is empty", "there is room, so the command is validated")
	table.addCommand(nil)
	_, err = table.Start("next", &coppicev1.Command{}, Defaults{}, false)
	assert.Equal(t, codes.ResourceExhausted, status.Code(err))
	assert.ErrorContains(t, err, "1024 commands")
}

func TestRememberedCommandLimit(t *testing.T) {
	table := newEmptyTable()
	find := func(id string) codes.Code {
		_, err := table.Get(id)
		return status.Code(err)
	}
	table.addCommand(nil)
	for range 4096 {
		delete(table.live, table.addCommand(nil))
	}
	assert.Equal(t, codes.OK, find("1"))
	table.addCommand(nil)
	assert.Equal(t, []codes.Code{codes.OK, codes.NotFound, codes.OK}, []codes.Code{find("0"), find("1"), find("2")})
}

func TestLargeCommandLimits(t *testing.T) {
	assert.NoError(t, check(ofSize(t, units.MiB+128*units.KiB)))
	assert.ErrorContains(t, check(ofSize(t, units.MiB+128*units.KiB+1)), "more than 1 MiB")

	table, large := newEmptyTable(), ofSize(t, units.MiB)
	first, second := table.addCommand(large), table.addCommand(large)
	for range 6 {
		table.addCommand(large)
	}
	table.addCommand(ofSize(t, 2*units.KiB))
	assert.True(t, first.command == large)
	table.addCommand(ofSize(t, 2*units.KiB+1))
	assert.Less(t, proto.Size(first.command), units.KiB)
	assert.True(t, second.command == large)
}
