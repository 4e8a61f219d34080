package agenttools

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"al.essio.dev/pkg/shellescape"
	"github.com/docker/go-units"
	"google.golang.org/protobuf/types/known/fieldmaskpb"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

type createInput struct {
	Name     string   `json:"name,omitempty" jsonschema:"a name to use in place of the id"`
	Template string   `json:"template,omitempty" jsonschema:"the template to start from"`
	Allow    []string `json:"allow,omitempty" jsonschema:"hosts that it may reach over HTTP and HTTPS, such as example.com or *.example.com"`
	Secrets  []string `json:"secrets,omitempty" jsonschema:"names of secrets to grant; each is a placeholder in the variable of its name, which works only at the secret's hosts"`
	MemoryMB uint32   `json:"memory_mb,omitempty" jsonschema:"its memory in MiB"`
}

func (t tools) create(ctx context.Context, in createInput) (string, error) {
	egress := &coppicev1.Egress{Secrets: in.Secrets}
	for _, host := range in.Allow {
		egress.Allow = append(egress.Allow, &coppicev1.HostRule{Host: host})
	}
	created, err := t.Sessions.CreateSession(ctx, &coppicev1.CreateSessionRequest{
		Name: in.Name, Template: in.Template, Egress: egress, Undo: true, Size: &coppicev1.Size{MemoryBytes: uint64(in.MemoryMB) * units.MiB},
	})
	return created.GetSession().GetId(), err
}

type target struct {
	Session string `json:"session" jsonschema:"the session's id or name"`
}

func (t tools) delete(ctx context.Context, in target) (string, error) {
	_, err := t.Sessions.DeleteSession(ctx, &coppicev1.DeleteSessionRequest{Session: in.Session})
	return "deleted", err
}

type snapshotInput struct {
	target
	Name string `json:"name,omitempty" jsonschema:"a name to use in place of the snapshot's id"`
}

func (t tools) snapshot(ctx context.Context, in snapshotInput) (string, error) {
	taken, err := t.Snapshots.CreateSnapshot(ctx, &coppicev1.CreateSnapshotRequest{Session: in.Session, Name: in.Name, Kind: coppicev1.SnapshotKind_SNAPSHOT_KIND_FULL})
	return taken.GetSnapshot().GetId(), err
}

type undoInput struct {
	target
	Snapshot string `json:"snapshot,omitempty" jsonschema:"the id or name of a snapshot to go back to"`
}

func (t tools) undo(ctx context.Context, in undoInput) (string, error) {
	if in.Snapshot != "" {
		back, err := t.Sessions.RollbackSession(ctx, &coppicev1.RollbackSessionRequest{Session: in.Session, Point: &coppicev1.RollbackSessionRequest_Snapshot{Snapshot: in.Snapshot}})
		return "Went back to " + in.Snapshot + ". " + t.describeRedo(ctx, in.Session, back.GetUndoSnapshotId()), err
	}
	back, err := t.Sessions.UndoCommand(ctx, &coppicev1.UndoCommandRequest{Session: in.Session})
	command := strings.TrimPrefix(back.GetSnapshot().GetBeforeCommand(), shellescape.QuoteCommand([]string{"/bin/sh", "-c", inShell})+" ")
	return fmt.Sprintf("Took back: %s\nNo process has survived. %s", command, t.describeRedo(ctx, in.Session, back.GetRedoSnapshotId())), err
}

// describeRedo says how to return to the state before an undo. Its snapshot may lack the memory.
func (t tools) describeRedo(ctx context.Context, session, snapshot string) string {
	found, _ := t.Snapshots.GetSnapshot(ctx, &coppicev1.GetSnapshotRequest{Session: session, Snapshot: snapshot})
	if found.GetSnapshot().GetKind() == coppicev1.SnapshotKind_SNAPSHOT_KIND_DISK {
		return "To have its files again, without its processes, call undo with the snapshot " + snapshot
	}
	return "To have it all again, call undo with the snapshot " + snapshot
}

type forkInput struct {
	target
	Count    uint32 `json:"count,omitempty" jsonschema:"how many copies, 1 by default"`
	Snapshot string `json:"snapshot,omitempty" jsonschema:"the id or name of a snapshot to copy in place of the present state"`
	DiskOnly bool   `json:"disk_only,omitempty" jsonschema:"copy the files and not the processes"`
}

func (t tools) fork(ctx context.Context, in forkInput) (string, error) {
	request := &coppicev1.ForkSessionRequest{Session: in.Session, Count: in.Count, DiskOnly: in.DiskOnly}
	if in.Snapshot != "" {
		request.Point = &coppicev1.ForkSessionRequest_Snapshot{Snapshot: in.Snapshot}
	}
	forked, err := t.Sessions.ForkSession(ctx, request)
	var children []string
	for _, child := range forked.GetSessions() {
		children = append(children, child.GetId())
	}
	return strings.Join(children, "\n"), err
}

type exposeInput struct {
	target
	Port uint16 `json:"port" jsonschema:"the port that the server listens on"`
}

func (t tools) expose(ctx context.Context, in exposeInput) (string, error) {
	found, err := t.Sessions.GetSession(ctx, &coppicev1.GetSessionRequest{Session: in.Session})
	if err != nil {
		return "", err
	}
	id, ports := found.GetSession().GetId(), found.GetSession().GetIngress().GetPublicPorts()
	url, err := t.PortURL(id, in.Port)
	if err == nil && !slices.Contains(ports, uint32(in.Port)) {
		_, err = t.Sessions.UpdateSession(ctx, &coppicev1.UpdateSessionRequest{
			Session: id, Ingress: &coppicev1.Ingress{PublicPorts: append(ports, uint32(in.Port))}, UpdateMask: &fieldmaskpb.FieldMask{Paths: []string{"ingress.public_ports"}},
		})
	}
	return url, err
}
