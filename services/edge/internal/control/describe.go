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

// info is a sandbox as a list or a lookup has it.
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
	// A paused sandbox is kept for good. Python's SDK wants to be told.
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

func (s *server) infoOf(r *http.Request, one *sandbox.Sandbox) info {
	i := info{
		access: s.accessTo(r, one), Alias: one.Settings.Template, Metadata: one.GetLabels(), size: sizeOf(one.GetSize()),
		// The SDKs' clocks have milliseconds.
		StartedAt: one.GetCreateTime().AsTime().Truncate(time.Millisecond), EndAt: one.End().Truncate(time.Millisecond),
		State: map[bool]string{true: "paused", false: "running"}[one.Paused()], Internet: one.Settings.Internet, Network: one.Settings.Network,
	}
	i.Lifecycle.OnTimeout, i.Lifecycle.AutoResume = map[bool]string{true: "pause", false: "kill"}[one.Settings.AutoPause], one.Settings.AutoResume
	return i
}

func (s *server) describe(r *http.Request, one *sandbox.Sandbox, _ nothing) (answer, error) {
	return ok(s.infoOf(r, one)), nil
}

func (s *server) list(r *http.Request, _ nothing) (answer, error) {
	query := r.URL.Query()
	labels, err := parseMetadata(query.Get("metadata"))
	if err != nil {
		return answer{}, status.Errorf(codes.InvalidArgument, "metadata is not a query string: %v", err)
	}
	after, err := time.Parse(time.RFC3339, cmp.Or(query.Get("startedAfter"), "1970-01-01T00:00:00Z"))
	if err != nil {
		return answer{}, status.Error(codes.InvalidArgument, "startedAfter is not a time as in RFC 3339")
	}
	states, template := strings.Join(query["state"], ","), query.Get("template")
	var found []info
	for session, err := range s.api.ListSessions(r.Context(), &coppicev1.ListSessionsRequest{Labels: labels, PageSize: 1000}) {
		if err != nil {
			return answer{}, err
		}
		one, _ := s.sandboxes.Of(session)
		if one == nil || one.Settings == nil || (template != "" && sandbox.TemplateName(template) != session.GetTemplate()) {
			continue
		}
		if i := s.infoOf(r, one); !i.StartedAt.Before(after) && (states == "" || slices.Contains(strings.Split(states, ","), i.State)) {
			i.AccessToken, i.TrafficToken, i.Network = "", "", sandbox.Network{}
			found = append(found, i)
		}
	}
	return page(r, found, query.Get("order") == "asc", func(i info) string { return fmt.Sprintf("%016x%s", i.StartedAt.UnixMilli(), i.SandboxID) })
}

// parseMetadata reads a query string whose keys and values were escaped once before.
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

// metrics has one sample, of now, since no history is kept.
func (s *server) metrics(r *http.Request, one *sandbox.Sandbox, _ nothing) (answer, error) {
	// A range that ends "now" has ended by the time that it arrives.
	const slack = 5
	now, samples := time.Now().UTC(), []map[string]any{}
	start, _ := strconv.ParseInt(r.URL.Query().Get("start"), 10, 64)
	end, noEnd := strconv.ParseInt(r.URL.Query().Get("end"), 10, 64)
	if one.Paused() || one.GetSuspendedForShutdown() || now.Unix()+slack < start || (noEnd == nil && now.Unix()-slack > end) {
		return ok(samples), nil
	}
	used, err := s.api.Sessions.GetSessionUsage(r.Context(), &coppicev1.GetSessionUsageRequest{Session: one.GetId()})
	has := one.GetSize()
	return ok(append(samples, map[string]any{
		"timestamp": now.Truncate(time.Second), "timestampUnix": now.Unix(), "cpuCount": has.GetCpus(), "cpuUsedPct": min(100, 100*used.GetCpus()/float64(has.GetCpus())),
		"memUsed": used.GetMemoryBytes(), "memCache": used.GetCacheBytes(), "memTotal": has.GetMemoryBytes(), "diskUsed": used.GetDiskBytes(), "diskTotal": has.GetDiskBytes(),
	})), err
}

// logs is the session's events.
func (s *server) logs(r *http.Request, one *sandbox.Sandbox, _ nothing) (answer, error) {
	start, _ := strconv.ParseInt(r.URL.Query().Get("start"), 10, 64)
	lines := []map[string]any{}
	for event, err := range s.api.WatchEvents(r.Context(), &coppicev1.WatchEventsRequest{Session: one.GetId()}) {
		if err != nil {
			return answer{}, err
		}
		if at := event.GetTime().AsTime(); at.UnixMilli() >= start {
			what := enum.Name(event.GetType())
			line, _ := json.Marshal(map[string]string{"level": "info", "logger": "coppice", "message": strings.TrimSpace(what + " " + event.GetMessage())})
			lines = append(lines, map[string]any{"timestamp": at, "line": string(line)})
		}
	}
	return ok(map[string]any{"logs": lines, "logEntries": []any{}}), nil
}
