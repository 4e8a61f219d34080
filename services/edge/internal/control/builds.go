package control

import (
	"cmp"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/docker/go-units"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/templatename"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/edge/internal/builds"
	"github.com/coppice/coppice/services/edge/internal/reply"
	"github.com/coppice/coppice/services/edge/internal/sandbox"
)

// uploadTime is how long an upload URL for a build's files is valid.
const uploadTime = time.Hour

type buildRequest struct {
	Name     string   `json:"name"`
	Alias    string   `json:"alias"`
	Tags     []string `json:"tags"`
	CPUCount uint32   `json:"cpuCount"`
	MemoryMB uint32   `json:"memoryMB"`
}

// ownerOf returns an opaque id for a request's key, so that only that key can use its builds and
// files.
func (s *server) ownerOf(r *http.Request) string { return s.sandboxes.Sign("owner", KeyOf(r.Header)) }

func (s *server) newBuild(r *http.Request, body buildRequest) (response, error) {
	requested := cmp.Or(body.Name, body.Alias)
	name, ownTag, hasTag := strings.Cut(requested, ":")
	if hasTag || len(body.Tags) == 0 {
		body.Tags = append([]string{cmp.Or(ownTag, sandbox.DefaultTag)}, body.Tags...)
	}
	names, err := []string{}, checkKey(r, s.api)
	for _, tag := range body.Tags {
		names, err = append(names, withTag(name, tag)), cmp.Or(err, templatename.Check(withTag(name, tag)))
	}
	if err != nil {
		return response{}, err
	}
	egress, err := s.sandboxes.Egress(r.Context(), sandbox.Settings{})
	if err != nil {
		return response{}, err
	}
	id, err := s.builds.Add(s.ownerOf(r), names, &coppicev1.Size{Cpus: body.CPUCount, MemoryBytes: uint64(body.MemoryMB) * units.MiB}, egress)
	return response{status: http.StatusAccepted, body: map[string]any{
		"templateID": name, "buildID": id, "tags": body.Tags, "names": []string{name}, "aliases": []string{name}, "public": false,
	}}, err
}

func (s *server) findFiles(r *http.Request, _ noBody) (response, error) {
	name, until := builds.FilesName(s.ownerOf(r), r.PathValue("hash")), strconv.FormatInt(time.Now().Add(uploadTime).Unix(), 10)
	target := url.URL{Scheme: "http", Host: r.Host, Path: "/build-files/" + name}
	if r.TLS != nil || r.Header.Get("X-Forwarded-Proto") == "https" {
		target.Scheme = "https"
	}
	// The SDKs send no key with the upload.
	target.RawQuery = url.Values{"until": {until}, "token": {s.sandboxes.Sign("upload", name+" "+until)}}.Encode()
	return created(map[string]any{"present": s.builds.HasFiles(name), "url": target.String()}), checkKey(r, s.api)
}

func (s *server) receiveFiles(w http.ResponseWriter, r *http.Request) {
	name, until := r.PathValue("name"), r.URL.Query().Get("until")
	seconds, _ := strconv.ParseInt(until, 10, 64)
	if !sandbox.EqualTokens(r.URL.Query().Get("token"), s.sandboxes.Sign("upload", name+" "+until)) || seconds < time.Now().Unix() {
		reply.Status(w, http.StatusUnauthorized, "the URL has expired, or is not one that the edge gave out")
	} else if err := s.builds.PutFiles(r.Context(), name, r.Body); err != nil {
		reply.Error(w, err)
	}
}

func (s *server) startBuild(r *http.Request, recipe builds.Recipe) (response, error) {
	build, err := s.builds.Find(s.ownerOf(r), r.PathValue("build"))
	if err == nil {
		build.Start(r.Context(), recipe)
	}
	return response{status: http.StatusAccepted, body: struct{}{}}, err
}

func (s *server) buildStatus(r *http.Request, _ noBody) (response, error) {
	progress := builds.Progress{Status: "ready", Logs: []string{}, Entries: []builds.Entry{}}
	if build, err := s.builds.Find(s.ownerOf(r), r.PathValue("build")); err == nil {
		offset, _ := strconv.Atoi(r.URL.Query().Get("logsOffset"))
		progress = build.Progress(max(offset, 0))
	} else if _, lookUpErr := s.findTemplate(r, withTag(r.PathValue("id"), r.PathValue("build"))); status.Code(lookUpErr) == codes.NotFound {
		return response{}, err
	} else if lookUpErr != nil {
		return response{}, lookUpErr
	}
	progress.TemplateID, progress.BuildID = r.PathValue("id"), r.PathValue("build")
	return ok(progress), nil
}
