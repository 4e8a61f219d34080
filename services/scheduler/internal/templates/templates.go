// Package templates builds, names and deletes organisations' templates.
//
// A template is a record with up to two snapshots: a disk, and usually the memory of its first
// boot. Nodes and the bucket hold those like a session's snapshots. A build writes the record
// first, unpublished and with a lease, so that whatever it leaves behind can be found and deleted.
// Publishing gives the template its digest and its name in one transaction.
package templates

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/arch"
	"github.com/coppice/coppice/internal/templatename"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/background"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/sessions"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Manager serves the calls on all organisations' templates.
type Manager struct {
	Store     *store.Store
	Fleet     *fleet.Fleet
	Jobs      *background.Jobs
	Sessions  *sessions.Manager
	Snapshots *snapshots.Manager
	// DefaultSize is the size of the built-in template, and of an import that names none.
	DefaultSize *coppicev1.Size
	// CheckKeyRevoked returns an error if the organisation has revoked its encryption key.
	CheckKeyRevoked func(org string) error
}

// Get describes a template. Its build-only variables may be confidential, so they are optional.
func (m *Manager) Get(ctx context.Context, org, nameOrDigest string, withBuildEnv bool) (*coppicev1.Template, error) {
	template, err := m.Store.Template(ctx, org, nameOrDigest)
	if err != nil {
		return nil, err
	}
	described := m.describe(template)
	if withBuildEnv {
		described.Defaults.BuildEnv = template.GetConfig().GetBuildEnv()
	}
	return described, nil
}

// builtInPage is the token of a last page that holds only the built-in template.
const builtInPage = "built-in"

// List returns a page of an organisation's named templates, newest first, and then the built-in one.
func (m *Manager) List(ctx context.Context, org string, req *coppicev1.ListTemplatesRequest, size int) (*coppicev1.ListTemplatesResponse, error) {
	page := &coppicev1.ListTemplatesResponse{}
	if req.GetPageToken() != builtInPage {
		found, next, err := m.Store.ListTemplates(ctx, org, req, size)
		if err != nil {
			return nil, err
		}
		page.NextPageToken = next
		for _, template := range found {
			page.Templates = append(page.Templates, m.describe(template))
		}
	}
	switch {
	case page.GetNextPageToken() != "" || len(req.GetLabels()) > 0:
	case len(page.GetTemplates()) == size:
		page.NextPageToken = builtInPage
	default:
		base, err := m.Get(ctx, org, templatename.Base, false)
		if err == nil {
			page.Templates = append(page.Templates, base)
		} else if status.Code(err) != codes.NotFound {
			return nil, err
		}
	}
	return page, nil
}

// describe returns what callers see of a template, without its build-only variables.
func (m *Manager) describe(template *store.Template) *coppicev1.Template {
	described := &coppicev1.Template{
		Digest: template.GetDigest(), Names: template.GetNames(), Defaults: defaultsOf(template.GetConfig()),
		Size: template.GetSize(), Labels: template.GetLabels(), Warm: template.GetMemory() != nil,
		CreateTime: template.GetCreateTime(), DeleteTime: template.GetDeleteTime(), Architecture: arch.Of(template.GetConfig().GetArchitecture()),
	}
	described.Defaults.BuildEnv = nil
	if template.BuiltIn() {
		described.BuiltIn, described.Warm, described.Size = true, true, m.DefaultSize
	}
	return described
}

func defaultsOf(config *nodev1.Template) *coppicev1.TemplateDefaults {
	return &coppicev1.TemplateDefaults{
		Env: config.GetEnv(), BuildEnv: config.GetBuildEnv(), User: config.GetUser(), Workdir: config.GetWorkdir(),
		StartArgs: config.GetStartArgs(), ReadyArgs: config.GetReadyArgs(), ReadyTimeout: config.GetReadyTimeout(), OnBuild: config.GetOnBuild(),
	}
}

// configOf is the reverse of defaultsOf. origin gives the architecture, and the digest of the built-in
// template whose disk is most like this one's, so that nodes and the bucket can share their blocks.
func configOf(defaults *coppicev1.TemplateDefaults, origin *nodev1.Template) *nodev1.Template {
	return &nodev1.Template{
		Digest: origin.GetDigest(), Architecture: arch.Of(origin.GetArchitecture()),
		Env: defaults.GetEnv(), BuildEnv: defaults.GetBuildEnv(), User: defaults.GetUser(), Workdir: defaults.GetWorkdir(),
		StartArgs: defaults.GetStartArgs(), ReadyArgs: defaults.GetReadyArgs(), ReadyTimeout: defaults.GetReadyTimeout(), OnBuild: defaults.GetOnBuild(),
	}
}
