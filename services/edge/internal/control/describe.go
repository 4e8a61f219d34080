package control

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/docker/go-units"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/enum"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/edge/internal/sandbox"
)

// info describes a sandbox, in a list or on its own.
type info struct {
	access
	Alias     string            `json:"alias"`
	Metadata  map[string]string `json:"metadata,omitempty"`
	StartedAt time.Time         `json:"startedAt"`
	EndAt     time.Time         `json:"endAt"`
	State     string            `json:"state"`
	size
	Internet  *bool           `json:"allowInternetAccess,omitempty"`
	Network   sandbox.Network `json:"network,omitzero"`
	Lifecycle struct {
		OnTimeout  string `json:"onTimeout"`
		AutoResume bool   `json:"autoResume"`
	} `json:"lifecycle"`
	// A paused sandbox never expires. Python's SDK requires these fields even so.
	Retention *int64     `json:"pausedRetentionSeconds"`
	ExpiresAt *time.Time `json:"expiresAt"`
}

type size struct {
	CPUCount   uint32 `json:"cpuCount"`
	MemoryMB   uint64 `json:"memoryMB"`
	DiskSizeMB uint64 `json:"diskSizeMB"`
}

func sizeOf(s *coppicev1.Size) size {
	return size{s.GetCpus(), s.GetMemoryBytes() / units.MiB, s.GetDiskBytes() / units.MiB}
}

func (s *server) infoOf(r *http.Request, sb *sandbox.Sandbox) info {
	i := info{
		access: s.accessTo(r, sb), Alias: sb.Settings.Template, Metadata: sb.GetLabels(), size: sizeOf(sb.GetSize()),
		// The SDKs' timestamps have millisecond precision.
		StartedAt: sb.GetCreateTime().AsTime().Truncate(time.Millisecond), EndAt: sb.End().Truncate(time.Millisecond),
		State: map[bool]string{true: "paused", false: "running"}[sb.Paused()], Internet: sb.Settings.Internet, Network: sb.Settings.Network,
	}
	i.Lifecycle.OnTimeout, i.Lifecycle.AutoResume = map[bool]string{true: "pause", false: "kill"}[sb.Settings.AutoPause], sb.Settings.AutoResume
	return i
}

func (s *server) describe(r *http.Request, sb *sandbox.Sandbox, _ noBody) (response, error) {
	return ok(s.infoOf(r, sb)), nil
}

func (s *server) list(r *http.Request, _ noBody) (response, error) {
	query := r.URL.Query()
	labels, err := parseMetadata(query.Get("metadata"))
	if err != nil {
		return response{}, status.Errorf(codes.InvalidArgument, "metadata is not a query string: %v", err)
	}
	after, err := time.Parse(time.RFC3339, cmp.Or(query.Get("startedAfter"), "1970-01-01T00:00:00Z"))
	if err != nil {
		return response{}, status.Error(codes.InvalidArgument, "startedAfter is not a time as in RFC 3339")
	}
	states, template := strings.Join(query["state"], ","), query.Get("template")
	var found []info
	for session, err := range s.api.ListSessions(r.Context(), &coppicev1.ListSessionsRequest{Labels: labels, PageSize: 1000}) {
		if err != nil {
			return response{}, err
		}
		sb, _ := s.sandboxes.Of(session)
		if sb == nil || sb.Settings == nil || (template != "" && !sb.IsFrom(template)) {
			continue
		}
		if i := s.infoOf(r, sb); !i.StartedAt.Before(after) && (states == "" || slices.Contains(strings.Split(states, ","), i.State)) {
			i.AccessToken, i.TrafficToken, i.Network = "", "", sandbox.Network{}
			found = append(found, i)
		}
	}
	return page(r, found, query.Get("order") == "asc", func(i info) string { return fmt.Sprintf("%016x%s", i.StartedAt.UnixMilli(), i.SandboxID) })
}

// parseMetadata parses a query string whose keys and values were escaped twice.
func parseMetadata(text string) (map[string]string, error) {
	pairs, err := url.ParseQuery(text)
	labels := map[string]string{}
	for escaped := range pairs {
		key, keyErr := url.PathUnescape(escaped)
		value, valueErr := url.PathUnescape(pairs.Get(escaped))
		labels[key], err = value, cmp.Or(err, keyErr, valueErr)
	}
	return labels, err
}

// metrics returns only a current sample, since no history is kept.
func (s *server) metrics(r *http.Request, sb *sandbox.Sandbox, _ noBody) (response, error) {
	// A range that ends "now" is already in the past when the request arrives.
	const slack = 5
	now, samples := time.Now().UTC(), []map[string]any{}
	start, _ := strconv.ParseInt(r.URL.Query().Get("start"), 10, 64)
	end, noEnd := strconv.ParseInt(r.URL.Query().Get("end"), 10, 64)
	if sb.Paused() || sb.GetSuspendedForShutdown() || now.Unix()+slack < start || (noEnd == nil && now.Unix()-slack > end) {
		return ok(samples), nil
	}
	used, err := s.api.Sessions.GetSessionUsage(r.Context(), &coppicev1.GetSessionUsageRequest{Session: sb.GetId()})
	resources := sb.GetSize()
	return ok(append(samples, map[string]any{
		"timestamp": now.Truncate(time.Second), "timestampUnix": now.Unix(), "cpuCount": resources.GetCpus(), "cpuUsedPct": min(100, 100*used.GetCpus()/float64(resources.GetCpus())),
		"memUsed": used.GetMemoryBytes(), "memCache": used.GetCacheBytes(), "memTotal": resources.GetMemoryBytes(), "diskUsed": used.GetDiskBytes(), "diskTotal": resources.GetDiskBytes(),
	})), err
}

// logs returns the session's events as log lines.
func (s *server) logs(r *http.Request, sb *sandbox.Sandbox, _ noBody) (response, error) {
	start, _ := strconv.ParseInt(r.URL.Query().Get("start"), 10, 64)
	lines := []map[string]any{}
	for event, err := range s.api.WatchEvents(r.Context(), &coppicev1.WatchEventsRequest{Session: sb.GetId()}) {
		if err != nil {
			return response{}, err
		}
		if at := event.GetTime().AsTime(); at.UnixMilli() >= start {
			what := enum.Name(event.GetType())
			line, _ := json.Marshal(map[string]string{"level": "info", "logger": "coppice", "message": strings.TrimSpace(what + " " + event.GetMessage())})
			lines = append(lines, map[string]any{"timestamp": at, "line": string(line)})
		}
	}
	return ok(map[string]any{"logs": lines, "logEntries": []any{}}), nil
}
