package control

import (
	"cmp"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/edge/internal/builds"
	"github.com/coppice/coppice/services/edge/internal/sandbox"
)

type tagInfo struct {
	Tag       string    `json:"tag"`
	BuildID   string    `json:"buildID"`
	CreatedAt time.Time `json:"createdAt"`
	// digest is empty while the build is under way.
	digest string
}

// tagsOf describes each tag of a template name, with those of the caller's builds that are under
// way. It fails if there are none.
func (s *server) tagsOf(r *http.Request, wanted string) ([]tagInfo, error) {
	wanted, _ = splitName(sandbox.TemplateName(wanted))
	// A build that ends between these two reads is in both.
	pending := s.builds.Pending(s.ownerOf(r))
	all, err := s.templates(r)
	tags := map[string]tagInfo{}
	for _, t := range all {
		for _, fullName := range builds.Tagged(t) {
			if name, tag := splitName(fullName); name == wanted {
				tags[tag] = tagInfo{tag, builds.IDOf(t, fullName), t.GetCreateTime().AsTime(), t.GetDigest()}
			}
		}
	}
	for _, build := range pending {
		for _, fullName := range build.Names {
			if name, tag := splitName(fullName); name == wanted {
				tags[tag] = tagInfo{Tag: tag, BuildID: build.ID, CreatedAt: build.Added}
			}
		}
	}
	if err == nil && len(tags) == 0 {
		err = status.Errorf(codes.NotFound, "template '%.200s' not found: list the templates, or build it", wanted)
	}
	return slices.SortedFunc(maps.Values(tags), func(a, b tagInfo) int {
		return cmp.Or(b.CreatedAt.Compare(a.CreatedAt), strings.Compare(a.Tag, b.Tag))
	}), err
}

// findTemplate looks up NAME:TAG or NAME:BUILD_ID. Its errors have the words that E2B's clients look for.
func (s *server) findTemplate(r *http.Request, fullName string) (tagInfo, error) {
	found, err := s.api.Templates.GetTemplate(r.Context(), &coppicev1.GetTemplateRequest{Template: fullName})
	if t := found.GetTemplate(); status.Code(err) != codes.NotFound {
		return tagInfo{BuildID: builds.IDOf(t, fullName), digest: t.GetDigest()}, err
	}
	// The id of a template that no edge has built is none of its names.
	name, wanted := splitName(fullName)
	tags, err := s.tagsOf(r, name)
	for _, tag := range tags {
		if tag.BuildID == wanted && tag.digest != "" {
			return tag, nil
		}
	}
	return tagInfo{}, cmp.Or(err, status.Errorf(codes.NotFound, "tag '%.200s' does not exist for template '%s', or its build has not finished", wanted, name))
}

func (s *server) aliasOrTags(r *http.Request, _ noBody) (response, error) {
	switch id, part := r.PathValue("id"), r.PathValue("part"); {
	case id == "aliases":
		_, err := s.tagsOf(r, part)
		return ok(map[string]any{"templateID": part, "public": false}), err
	case part == "tags":
		tags, err := s.tagsOf(r, id)
		return ok(tags), err
	default:
		return response{}, status.Errorf(codes.Unimplemented, "Coppice does not have GET %s of E2B's API", r.URL.EscapedPath())
	}
}

type tagRequest struct {
	Target string   `json:"target"`
	Name   string   `json:"name"`
	Tags   []string `json:"tags"`
}

// withTag joins a name and a tag. The tag may be given as NAME:TAG.
func withTag(name, tag string) string {
	name, _, _ = strings.Cut(name, ":")
	return sandbox.TemplateName(name + ":" + strings.TrimPrefix(tag, name+":"))
}

func (s *server) tag(r *http.Request, body tagRequest) (response, error) {
	found, err := s.findTemplate(r, sandbox.TemplateName(body.Target))
	if err != nil {
		return response{}, err
	}
	var names []string
	for _, tag := range body.Tags {
		names = append(names, withTag(body.Target, tag))
	}
	return created(map[string]any{"buildID": found.BuildID, "tags": body.Tags}), s.builds.Tag(r.Context(), found.digest, found.BuildID, names)
}

func (s *server) untag(r *http.Request, body tagRequest) (response, error) {
	for _, tag := range body.Tags {
		if err := s.builds.Untag(r.Context(), withTag(body.Name, tag)); err != nil {
			return response{}, err
		}
	}
	return noContent, nil
}
