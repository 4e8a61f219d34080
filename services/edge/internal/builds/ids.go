package builds

import (
	"context"
	"slices"
	"strings"

	"github.com/google/uuid"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// A finished build's id is kept in its template's names, which are a stored format. NAME:ID is what
// a create names. NAME:ID.TAG says that the tag came from this build, since builds with the same
// result share a template. Ids sort by the time of their builds.

const (
	idLength = 36
	// idSuffix tells a build's id from a UUID that a user has chosen as a tag.
	idSuffix = "c0991ce0"
	// maxTag leaves room for an id in a name's tag.
	maxTag = 128 - idLength - 1
	// keptUntagged is how many of a name's builds stay after their tags have moved on.
	keptUntagged = 5
)

func newID() string { return uuid.Must(uuid.NewV7()).String()[:idLength-len(idSuffix)] + idSuffix }

// idIn returns the id of the build that a name records, or "" for an ordinary name.
func idIn(fullName string) string {
	_, tag, _ := strings.Cut(fullName, ":")
	if id, _, _ := strings.Cut(tag, "."); len(id) == idLength && strings.HasSuffix(id, idSuffix) && uuid.Validate(id) == nil {
		return id
	}
	return ""
}

// Tagged returns a template's names, less those that record builds.
func Tagged(t *coppicev1.Template) []string {
	return slices.DeleteFunc(slices.Clone(t.GetNames()), func(name string) bool { return idIn(name) != "" })
}

// IDOf returns the id of the build behind one of a template's names. A template that was made in
// another way has an id all the same, which comes from its digest.
func IDOf(t *coppicev1.Template, fullName string) string {
	if id := idIn(fullName); id != "" {
		return id
	}
	name, tag, _ := strings.Cut(fullName, ":")
	newest := ""
	for _, other := range t.GetNames() {
		if id := idIn(other); id != "" && other == name+":"+id+"."+tag {
			newest = max(newest, id)
		}
	}
	if newest == "" {
		return uuid.NewSHA1(uuid.Nil, []byte(t.GetDigest())).String()
	}
	return newest
}

// Tag gives a build's template these names, and records the build under them.
func (b *Builds) Tag(ctx context.Context, digest, id string, fullNames []string) error {
	var all []string
	for _, fullName := range fullNames {
		name, tag, _ := strings.Cut(fullName, ":")
		if record := name + ":" + id; idIn(record) != "" {
			all = append(all, record)
			if len(tag) <= maxTag {
				all = append(all, record+"."+tag)
			}
		}
	}
	// The tags come last, so that whoever finds one can create from its id.
	for _, name := range append(all, fullNames...) {
		if _, err := b.api.Templates.TagTemplate(ctx, &coppicev1.TagTemplateRequest{Template: digest, Name: name}); err != nil {
			return err
		}
	}
	return nil
}

// records returns the names that record each of a template name's builds, and the builds that have a tag.
func (b *Builds) records(ctx context.Context, name string) (byID map[string][]string, tagged map[string]bool, _ error) {
	byID, tagged = map[string][]string{}, map[string]bool{}
	templates, err := client.Collect(b.api.ListTemplates(ctx, &coppicev1.ListTemplatesRequest{PageSize: 1000}))
	for _, t := range templates {
		for _, fullName := range t.GetNames() {
			if !strings.HasPrefix(fullName, name+":") {
				continue
			}
			if id := idIn(fullName); id != "" {
				byID[id] = append(byID[id], fullName)
			} else {
				tagged[IDOf(t, fullName)] = true
			}
		}
	}
	return byID, tagged, err
}

// prune forgets a name's oldest builds that have no tag.
func (b *Builds) prune(ctx context.Context, name string) error {
	byID, tagged, err := b.records(ctx, name)
	if err != nil {
		return err
	}
	var untagged []string
	for id := range byID {
		if !tagged[id] {
			untagged = append(untagged, id)
		}
	}
	slices.Sort(untagged)
	for _, id := range untagged[:max(0, len(untagged)-keptUntagged)] {
		if err := b.removeNames(ctx, byID[id]); err != nil {
			return err
		}
	}
	return nil
}

// Untag removes a name. Its build goes with its last tag, and all builds with the name's last tag.
func (b *Builds) Untag(ctx context.Context, fullName string) error {
	found, err := b.api.Templates.GetTemplate(ctx, &coppicev1.GetTemplateRequest{Template: fullName})
	if err != nil {
		return err
	}
	if _, err := b.api.Templates.DeleteTemplate(ctx, &coppicev1.DeleteTemplateRequest{Template: fullName}); err != nil {
		return err
	}
	name, _, _ := strings.Cut(fullName, ":")
	byID, tagged, err := b.records(ctx, name)
	for id, names := range byID {
		if err == nil && (len(tagged) == 0 || !tagged[id] && id == IDOf(found.GetTemplate(), fullName)) {
			err = b.removeNames(ctx, names)
		}
	}
	return err
}

func (b *Builds) removeNames(ctx context.Context, names []string) error {
	for _, name := range names {
		if _, err := b.api.Templates.DeleteTemplate(ctx, &coppicev1.DeleteTemplateRequest{Template: name}); err != nil && status.Code(err) != codes.NotFound {
			return err
		}
	}
	return nil
}
