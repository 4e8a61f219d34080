package control

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/client/builder"
	"github.com/coppice/coppice/internal/templatename"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/edge/internal/builds"
	"github.com/coppice/coppice/services/edge/internal/sandbox"
)

// sourceLabel marks a template that is an E2B snapshot. Its value is the sandbox's id.
const sourceLabel = "e2b.snapshot-of"

// splitName returns a template's name and tag as E2B spells them.
func splitName(fullName string) (name, tag string) {
	if name, tag, _ = strings.Cut(fullName, ":"); tag == templatename.DefaultTag {
		tag = sandbox.DefaultTag
	}
	return name, tag
}

type snapshotInfo struct {
	SnapshotID string   `json:"snapshotID"`
	Names      []string `json:"names"`
	order      string
}

func snapshotOf(t *coppicev1.Template) snapshotInfo {
	info := snapshotInfo{order: fmt.Sprintf("%016x%s", t.GetCreateTime().AsTime().UnixMicro(), t.GetDigest())}
	for _, fullName := range t.GetNames() {
		name, tag := splitName(fullName)
		info.Names = append(info.Names, name+":"+tag)
	}
	info.SnapshotID = info.Names[0]
	return info
}

type snapshotRequest struct {
	Name   string `json:"name"`
	Memory *bool  `json:"memory"`
}

// snapshot creates a template, since an E2B snapshot outlives its sandbox.
func (s *server) snapshot(r *http.Request, sb *sandbox.Sandbox, body snapshotRequest) (response, error) {
	if err := cmp.Or(requireRunning(sb), templatename.Check(sandbox.TemplateName(cmp.Or(body.Name, "unnamed")))); err != nil {
		return response{}, err
	}
	if sb.GetSuspendedForShutdown() {
		if _, err := s.api.Sessions.RestoreSession(r.Context(), &coppicev1.RestoreSessionRequest{Session: sb.GetId()}); err != nil {
			return response{}, err
		}
	}
	kind := map[bool]coppicev1.SnapshotKind{true: coppicev1.SnapshotKind_SNAPSHOT_KIND_FULL, false: coppicev1.SnapshotKind_SNAPSHOT_KIND_DISK}[trueByDefault(body.Memory)]
	taken, err := s.api.Snapshots.CreateSnapshot(r.Context(), &coppicev1.CreateSnapshotRequest{Session: sb.GetId(), Kind: kind})
	if err != nil {
		return response{}, err
	}
	id := taken.GetSnapshot().GetId()
	spec := &coppicev1.TemplateSpec{Name: sandbox.TemplateName(cmp.Or(body.Name, id)), Labels: map[string]string{sourceLabel: sb.GetId()}, Cold: !trueByDefault(body.Memory)}
	made, err := s.api.Templates.CreateTemplate(r.Context(), &coppicev1.CreateTemplateRequest{Spec: spec, Session: sb.GetId(), Snapshot: id})
	// The template has its own copy. If this fails, the snapshot is deleted with its sandbox.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(r.Context()), time.Minute)
	defer cancel()
	if _, err := s.api.Snapshots.DeleteSnapshot(ctx, &coppicev1.DeleteSnapshotRequest{Session: sb.GetId(), Snapshot: id}); err != nil {
		slog.WarnContext(ctx, "could not delete the snapshot that a template was made from", "session", sb.GetId(), "snapshot", id, "error", err)
	}
	if err != nil {
		return response{}, err
	}
	return created(snapshotOf(made.GetTemplate())), nil
}

func (s *server) templates(r *http.Request) ([]*coppicev1.Template, error) {
	all, err := client.Collect(s.api.ListTemplates(r.Context(), &coppicev1.ListTemplatesRequest{PageSize: 1000}))
	return slices.DeleteFunc(all, func(t *coppicev1.Template) bool { return strings.HasPrefix(t.GetNames()[0], builder.CachePrefix) }), err
}

func (s *server) listSnapshots(r *http.Request, _ noBody) (response, error) {
	all, err := s.templates(r)
	if err != nil {
		return response{}, err
	}
	var found []snapshotInfo
	name, from := r.URL.Query().Get("name"), r.URL.Query().Get("sandboxID")
	for _, t := range all {
		source := t.GetLabels()[sourceLabel]
		if source != "" && source == cmp.Or(from, source) && (name == "" || slices.Contains(t.GetNames(), sandbox.TemplateName(name))) {
			found = append(found, snapshotOf(t))
		}
	}
	return page(r, found, false, func(info snapshotInfo) string { return info.order })
}

func (s *server) listTemplates(r *http.Request, _ noBody) (response, error) {
	all, err := s.templates(r)
	listed, seen := []map[string]any{}, map[string]bool{}
	for _, t := range all {
		for _, fullName := range builds.Tagged(t) {
			name, _ := splitName(fullName)
			if seen[name] || t.GetLabels()[sourceLabel] != "" {
				continue
			}
			resources, at := sizeOf(t.GetSize()), t.GetCreateTime().AsTime()
			seen[name], listed = true, append(listed, map[string]any{
				"templateID": name, "buildID": builds.IDOf(t, fullName), "aliases": []string{name}, "names": []string{name}, "public": false, "buildStatus": "ready",
				"cpuCount": resources.CPUCount, "memoryMB": resources.MemoryMB, "diskSizeMB": resources.DiskSizeMB, "envdVersion": sandbox.EnvdVersion,
				"createdAt": at, "updatedAt": at, "createdBy": nil, "lastSpawnedAt": nil, "spawnCount": 0, "buildCount": 1,
			})
		}
	}
	return ok(listed), err
}

func (s *server) deleteTemplate(r *http.Request, _ noBody) (response, error) {
	if name := r.PathValue("id"); strings.Contains(name, ":") {
		return noContent, s.builds.Untag(r.Context(), sandbox.TemplateName(name))
	}
	_, err := s.api.Templates.DeleteTemplate(r.Context(), &coppicev1.DeleteTemplateRequest{Template: strings.ToLower(r.PathValue("id"))})
	return noContent, err
}
