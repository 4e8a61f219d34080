package cli

import (
	"encoding/json"
	"slices"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestCreate(t *testing.T) {
	f := newFake(t)
	got := f.run("create --memory 512MiB --disk 2G --env A=b,c=d --label k=")
	assert.Equal(t, 0, got.code)
	assert.Equal(t, "s1\n", got.stdout)
	request := await[*coppicev1.CreateSessionRequest](f)
	assert.EqualValues(t, 512<<20, request.GetSize().GetMemoryBytes())
	assert.EqualValues(t, 2<<30, request.GetSize().GetDiskBytes())
	assert.Equal(t, map[string]string{"A": "b,c=d"}, request.GetEnv())
	assert.Equal(t, map[string]string{"k": ""}, request.GetLabels())
}

// The first backquoted part of a flag's usage is shown as the name of its value.
func TestHelpNamesEachFlagsValueInOneWord(t *testing.T) {
	for commands := []*cobra.Command{rootCommand("")}; len(commands) > 0; commands = slices.Concat(commands[1:], commands[0].Commands()) {
		commands[0].Flags().VisitAll(func(flag *pflag.Flag) {
			value, _ := pflag.UnquoteUsage(flag)
			assert.NotContains(t, value, " ", "%s --%s", commands[0].CommandPath(), flag.Name)
		})
	}
}

func TestListAsJSON(t *testing.T) {
	f := newFake(t)
	var sessions []map[string]any
	require.NoError(t, json.Unmarshal([]byte(f.run("ls --json --state paused --label a=b").stdout), &sessions))
	require.Len(t, sessions, 1)
	assert.Subset(t, sessions[0], map[string]any{"id": "s1", "state": "rolling_back", "node": "", "labels": map[string]any{}, "create_time": nil})
	assert.Subset(t, sessions[0]["size"], map[string]any{"memory_bytes": float64(1 << 33)})
	request := await[*coppicev1.ListSessionsRequest](f)
	assert.Equal(t, []coppicev1.SessionState{coppicev1.SessionState_SESSION_STATE_PAUSED}, request.GetStates())
	assert.Equal(t, map[string]string{"a": "b"}, request.GetLabels())
}

func TestBadUsageSendsNothing(t *testing.T) {
	f := newFake(t)
	for line, want := range map[string]outcome{
		"create --memory lots":          {1, "", "such as 512MiB"},
		"create --env A":                {1, "", "NAME=value"},
		"ls --state asleep":             {1, "", "running, pausing"},
		"pause":                         {1, "", "usage: coppice pause ID"},
		"fork -n 0 s1":                  {1, "", "at least 1"},
		"fork --at= s1":                 {1, "", "point is empty"},
		"create --pause-budget 2":       {1, "", "percentage"},
		"create --idle-pause 5":         {1, "", "such as 30s"},
		"create --delete-at 2001-01-01": {1, "", "has passed"},
		"rollback s1":                   {1, "", "either a snapshot"},
		"rollback s1 a --to 1m":         {1, "", "either a snapshot"},
		"rollback s1 --to soon":         {1, "", "not a time"},
		"rollback s1 --to 2999-01-01":   {1, "", "still to come"},
		"kill -s 0 s1 p1":               {1, "", "not a signal"},
		"cp a b":                        {1, "", "ID:PATH"},
		"node lz":                       {1, "", `"lz"`},
		"exec --nope s1 -- true":        {125, "", "unknown flag"},
		"exec s1 --":                    {125, "", "command is missing"},
		"exec -- ls -l":                 {125, "", "id is missing"},
		"exec --timeout -1s s1 -- true": {125, "", "negative"},
		"run":                           {125, "", "missing"},
	} {
		got := f.run(line)
		assert.Equal(t, want.code, got.code, line)
		assert.Empty(t, got.stdout, line)
		assert.Contains(t, got.stderr, want.stderr, line)
	}
	assert.Empty(t, f.requests)
}

func TestRemoveCarriesOnAndSaysWhatFailed(t *testing.T) {
	f := newFake(t)
	got := f.run("rm gone s1")
	assert.Equal(t, 1, got.code)
	assert.Contains(t, got.stderr, `coppice: no such session\x1b[2J\u009b`)
	await[*coppicev1.DeleteSessionRequest](f)
	assert.Equal(t, "s1", await[*coppicev1.DeleteSessionRequest](f).GetSession())
}

func TestGuestTextCannotControlTheTerminal(t *testing.T) {
	f := newFake(t)
	for _, line := range []string{"ps s1", "ps -q s1", "ps --json s1"} {
		stdout := f.run(line).stdout
		assert.Contains(t, stdout, `[2J\u009b\r`, line)
		assert.NotRegexp(t, "[\x1b\u009b\r]|a\nb", stdout, line)
	}
}

func TestRollbackSaysHowToUndo(t *testing.T) {
	got := newFake(t).run("rollback s1 before")
	assert.Empty(t, got.stdout)
	assert.Contains(t, got.stderr, "coppice rollback s1 u1")
	assert.Contains(t, got.stderr, "processes are gone")
}
