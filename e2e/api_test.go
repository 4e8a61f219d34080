package e2e

import (
	"crypto/rand"
	"slices"
	"testing"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/reflection/grpc_reflection_v1"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/ids"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// bareConn returns a connection that sends no API key.
func (r *rig) bareConn() (conn *grpc.ClientConn, key string) {
	access, err := client.StackConfig(r.DataDir)
	require.NoError(r.t, err)
	conn, err = grpc.NewClient(access.Addr, grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(r.t, err)
	r.t.Cleanup(func() { _ = conn.Close() })
	return conn, access.APIKey
}

func TestHealthAndReflection(t *testing.T) {
	r := shared(t)
	conn, key := r.bareConn()
	health, err := grpc_health_v1.NewHealthClient(conn).Check(r.ctx, &grpc_health_v1.HealthCheckRequest{})
	require.NoError(t, err)
	assert.Equal(t, grpc_health_v1.HealthCheckResponse_SERVING, health.GetStatus())

	stream, err := grpc_reflection_v1.NewServerReflectionClient(conn).ServerReflectionInfo(
		metadata.AppendToOutgoingContext(r.ctx, "authorization", "Bearer "+key))
	require.NoError(t, err)
	require.NoError(t, stream.Send(&grpc_reflection_v1.ServerReflectionRequest{MessageRequest: &grpc_reflection_v1.ServerReflectionRequest_ListServices{}}))
	listed, err := stream.Recv()
	require.NoError(t, err)
	for _, service := range []string{"Session", "Snapshot", "Process", "File", "Event", "Node"} {
		assert.Contains(t, listed.String(), "coppice.v1."+service+"Service")
	}
	assert.NotContains(t, listed.String(), "FleetService")
}

func TestListsArePagedAndFiltered(t *testing.T) {
	r, mine := shared(t), rand.Text()
	var made []session
	var newestFirst []string
	for _, colour := range []string{"red", "blue", "red"} {
		s := r.createWith(&v1.CreateSessionRequest{Labels: map[string]string{"test": mine, "colour": colour}})
		made, newestFirst = append(made, s), slices.Insert(newestFirst, 0, s.id)
	}
	made[0].pause()
	list := func(labels map[string]string, states ...v1.SessionState) []string {
		labels["test"] = mine
		all, err := client.Collect(r.ListSessions(r.ctx, &v1.ListSessionsRequest{PageSize: 1, Labels: labels, States: states}))
		require.NoError(t, err)
		return idsOf(all)
	}
	assert.Equal(t, newestFirst, list(map[string]string{}))
	assert.Equal(t, []string{made[2].id, made[0].id}, list(map[string]string{"colour": "red"}))
	assert.Equal(t, []string{made[0].id}, list(map[string]string{}, paused))
	assert.Empty(t, list(map[string]string{"colour": "*"}))

	page, err := r.Sessions.ListSessions(r.ctx, &v1.ListSessionsRequest{PageSize: 2})
	require.NoError(t, err)
	assert.LessOrEqual(t, len(page.GetSessions()), 2)
	assert.NotEmpty(t, page.GetNextPageToken())
	refused(t, errorOf(r.Sessions.ListSessions(r.ctx, &v1.ListSessionsRequest{PageToken: "?!"})), codes.InvalidArgument, "token")

	s := made[1]
	first, second := s.snapshot(disk), s.snapshot(disk)
	snapshots, err := client.Collect(r.ListSnapshots(r.ctx, &v1.ListSnapshotsRequest{Session: s.id, PageSize: 1}))
	require.NoError(t, err)
	snapshots = slices.DeleteFunc(snapshots, isTick)
	require.Len(t, snapshots, 2)
	assert.Equal(t, []string{second, first}, []string{snapshots[0].GetId(), snapshots[1].GetId()})
}

func TestBadInputAnUnknownID(t *testing.T) {
	r := shared(t)
	for _, id := range []string{ids.Session.New(), "nobody"} {
		for _, err := range []error{
			errorOf(r.Sessions.GetSession(r.ctx, &v1.GetSessionRequest{Session: id})),
			errorOf(r.Sessions.PauseSession(r.ctx, &v1.PauseSessionRequest{Session: id})),
			errorOf(r.Sessions.ForkSession(r.ctx, &v1.ForkSessionRequest{Session: id})),
			errorOf(r.Sessions.DeleteSession(r.ctx, &v1.DeleteSessionRequest{Session: id})),
			errorOf(r.Snapshots.CreateSnapshot(r.ctx, &v1.CreateSnapshotRequest{Session: id})),
			errorOf(r.Run(r.ctx, id, bash("true"), client.Streams{})),
			errorOf(client.Collect(r.WatchEvents(r.ctx, &v1.WatchEventsRequest{Session: id}))),
		} {
			refused(t, err, codes.NotFound, id+".*(list|ls)")
		}
	}

	s, strangers := r.create(), r.create().snapshot(disk)
	for _, snapshot := range []string{"nothing", strangers} {
		refused(t, errorOf(r.Sessions.RollbackSession(r.ctx, s.rollbackRequest(snapshot))), codes.NotFound, snapshot)
	}
	refused(t, errorOf(r.Attach(r.ctx, s.id, "nothing", nil, client.Streams{})), codes.NotFound, "nothing")
	refused(t, errorOf(r.Sessions.CreateSession(r.ctx, &v1.CreateSessionRequest{Template: "nothing"})), codes.NotFound, "nothing")
	assert.Empty(t, s.snapshots())
	assert.EqualValues(t, 1, s.get().GetGeneration())
}

func TestBadInputAStepThatTheStateForbids(t *testing.T) {
	s := shared(t).create()
	s.suspend()
	before := s.get()
	for _, err := range []error{
		errorOf(s.Sessions.PauseSession(s.ctx, &v1.PauseSessionRequest{Session: s.id})),
		errorOf(s.Sessions.ResumeSession(s.ctx, &v1.ResumeSessionRequest{Session: s.id})),
		errorOf(s.Snapshots.CreateSnapshot(s.ctx, &v1.CreateSnapshotRequest{Session: s.id})),
	} {
		refused(t, err, codes.FailedPrecondition, "suspended.*restore")
	}
	refused(t, errorOf(s.Snapshots.DeleteSnapshot(s.ctx, &v1.DeleteSnapshotRequest{Session: s.id, Snapshot: before.GetStoredSnapshotId()})),
		codes.FailedPrecondition, "restore")
	assert.EqualExportedValues(t, before, s.get())
}

func TestBadInputAnImpossibleCreate(t *testing.T) {
	r, labels, taken := shared(t), uniqueLabels(), "taken-"+rand.Text()
	r.createWith(&v1.CreateSessionRequest{Name: taken})
	for _, c := range []struct {
		request *v1.CreateSessionRequest
		code    codes.Code
		pattern string
	}{
		{&v1.CreateSessionRequest{Size: &v1.Size{Cpus: 1024}}, codes.ResourceExhausted, "no node"},
		{&v1.CreateSessionRequest{Size: &v1.Size{MemoryBytes: units.PiB}}, codes.ResourceExhausted, "no node"},
		{&v1.CreateSessionRequest{Size: &v1.Size{DiskBytes: units.PiB}}, codes.ResourceExhausted, "no node"},
		{&v1.CreateSessionRequest{Size: &v1.Size{MemoryBytes: units.MiB}}, codes.InvalidArgument, "128"},
		{&v1.CreateSessionRequest{Size: &v1.Size{DiskBytes: units.MiB}}, codes.InvalidArgument, "disk"},
		{&v1.CreateSessionRequest{Name: "../a b"}, codes.InvalidArgument, "name"},
		{&v1.CreateSessionRequest{Name: ids.Session.New()}, codes.InvalidArgument, "name"},
		{&v1.CreateSessionRequest{Name: taken}, codes.AlreadyExists, taken},
		{&v1.CreateSessionRequest{Env: map[string]string{"A=B": ""}}, codes.InvalidArgument, "A=B"},
	} {
		c.request.Labels = labels
		refused(t, errorOf(r.Sessions.CreateSession(r.ctx, c.request)), c.code, c.pattern)
	}
	assert.Empty(t, r.sessions(labels))
}

func TestBadInputAWrongKey(t *testing.T) {
	r := shared(t)
	s := r.create()
	conn, key := r.bareConn()
	for _, header := range [][]string{nil, {"authorization", "Bearer " + key[:len(key)-1]}, {"authorization", "Bearer "}} {
		ctx := metadata.AppendToOutgoingContext(r.ctx, header...)
		refused(t, errorOf(v1.NewSessionServiceClient(conn).DeleteSession(ctx, &v1.DeleteSessionRequest{Session: s.id})), codes.Unauthenticated, "key")
		stream, err := v1.NewProcessServiceClient(conn).RunProcess(ctx, &v1.RunProcessRequest{Session: s.id, Command: bash("touch intruder")})
		require.NoError(t, err)
		refused(t, errorOf(stream.Recv()), codes.Unauthenticated, "key")
	}
	s.sh("test ! -e intruder")
	assert.NotContains(t, r.Logs(1<<20), key[:len(key)-1])
}

func TestBadInputACommandThatCannotStart(t *testing.T) {
	s := shared(t).create()
	for pattern, command := range map[string]*v1.Command{
		"nonesuch.*(PATH|install)": {Args: []string{"nonesuch"}},
		"nemo":                     {Args: []string{"true"}, User: "nemo"},
		"/nowhere":                 {Args: []string{"true"}, Cwd: "/nowhere"},
		"args":                     {},
	} {
		refused(t, errorOf(s.Run(s.ctx, s.id, command, client.Streams{})), codes.InvalidArgument, pattern)
	}
	processes, err := client.Collect(s.ListProcesses(s.ctx, &v1.ListProcessesRequest{Session: s.id, IncludeEnded: true}))
	require.NoError(t, err)
	assert.Empty(t, processes)
}
