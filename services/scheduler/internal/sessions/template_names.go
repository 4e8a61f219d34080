package sessions

import (
	"context"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/templatespec"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	maxTemplateNames = 100
	// namelessFor lets the creates that have found a template finish, before it goes.
	namelessFor = 10 * time.Minute
)

// findTemplate returns the built-in template, or else an organisation's with its keeper.
func (m *Manager) findTemplate(ctx context.Context, org, name string) (*nodev1.Template, *store.Session, error) {
	handle := templatespec.Canonical(name)
	if builtIn := handle == templatespec.Canonical(""); builtIn || strings.HasPrefix(handle, templatespec.DigestPrefix) {
		if base, err := m.Store.Template(ctx, templatespec.Base); builtIn || handle == templatespec.DigestPrefix+base.GetDigest() {
			return base, nil, err
		}
	}
	keeper, err := m.Store.Keeper(ctx, org, handle)
	if err != nil {
		return nil, nil, err
	}
	return keeper.Record.GetTemplate(), keeper, nil
}

// Template describes a template, without its build-only variables.
func (m *Manager) Template(ctx context.Context, org, name string) (*coppicev1.Template, error) {
	template, err := m.TemplateWithBuildEnv(ctx, org, name)
	if err == nil {
		template.Defaults.BuildEnv = nil
	}
	return template, err
}

// TemplateWithBuildEnv describes all of a template.
func (m *Manager) TemplateWithBuildEnv(ctx context.Context, org, name string) (*coppicev1.Template, error) {
	template, keeper, err := m.findTemplate(ctx, org, name)
	switch {
	case err != nil:
		return nil, err
	case keeper != nil:
		described := DescribeTemplate(keeper)
		described.Defaults.BuildEnv = template.GetBuildEnv()
		return described, nil
	}
	return &coppicev1.Template{
		Digest: templatespec.DigestPrefix + template.GetDigest(), Names: []string{templatespec.Canonical("")}, Defaults: defaultsOf(template),
		Size: DefaultSize(m.Defaults), Warm: true, BuiltIn: true, CreateTime: template.GetCreateTime(),
	}, nil
}

// DescribeTemplate is what callers see of a keeper.
func DescribeTemplate(keeper *store.Session) *coppicev1.Template {
	defaults := defaultsOf(keeper.Record.GetTemplate())
	defaults.BuildEnv = nil
	return &coppicev1.Template{
		Digest: keeper.GetTemplateDigest(), Names: keeper.TemplateNames(), Defaults: defaults,
		Size: keeper.GetSize(), Labels: keeper.GetLabels(), Warm: keeper.Record.GetKept().GetWarmSnapshotId() != "",
		CreateTime: keeper.GetCreateTime(), DeleteTime: keeper.GetDeleteTime(),
	}
}

// TagTemplate points a name at a template.
func (m *Manager) TagTemplate(ctx context.Context, org string, req *coppicev1.TagTemplateRequest) (template *coppicev1.Template, _ error) {
	if err := templatespec.CheckName(req.GetName()); err != nil {
		return nil, err
	}
	_, err := m.Runner.Perform(ctx, idempotency.NoKey(org), func(p *lifecycle.Plan) error {
		_, keeper, err := m.findTemplate(ctx, org, req.GetTemplate())
		if err == nil && keeper == nil {
			err = status.Errorf(codes.InvalidArgument, "the template %q is built in, and takes no other name: build one from it", templatespec.Base)
		}
		if err == nil {
			keeper.DeleteTime = nil
			err = m.planName(ctx, p, keeper, req.GetName())
			template = DescribeTemplate(keeper)
		}
		return err
	})
	return template, err
}

// Publish names the template that a keeper has been filled with. If there is one with
// its digest, that takes its place.
func (m *Manager) Publish(ctx context.Context, filled *store.Session, spec *coppicev1.TemplateSpec) (template *coppicev1.Template, _ error) {
	org, id := filled.GetOrganisation(), filled.GetId()
	_, err := m.Runner.Perform(ctx, idempotency.NoKey(org), func(p *lifecycle.Plan) error {
		keeper, err := m.Store.Keeper(ctx, org, filled.GetTemplateDigest())
		p.Txn.ExpectKeeper(filled.GetTemplateDigest(), keeper)
		if status.Code(err) == codes.NotFound {
			if keeper, err = m.Store.Session(ctx, org, id); err == nil {
				keeper.DeleteTime, keeper.Record.Kept.Published, keeper.Record.Lease = spec.GetDeleteTime(), true, nil
			}
		}
		if err != nil {
			return err
		}
		if store.TimeOrNever(spec.GetDeleteTime()).After(store.TimeOrNever(keeper.GetDeleteTime())) {
			keeper.DeleteTime = spec.GetDeleteTime()
		}
		keeper.Labels, id = spec.GetLabels(), keeper.GetId()
		err = m.planName(ctx, p, keeper, spec.GetName())
		template = DescribeTemplate(keeper)
		return err
	})
	if err != nil {
		return nil, err
	}
	if id != filled.GetId() {
		m.Discard(filled)
		return template, nil
	}
	return template, m.Snapshots.PersistRecord(ctx, filled)
}

func (m *Manager) planName(ctx context.Context, p *lifecycle.Plan, keeper *store.Session, name string) error {
	handle := templatespec.Canonical(name)
	previous, err := m.Store.Keeper(ctx, keeper.GetOrganisation(), handle)
	if err != nil && status.Code(err) != codes.NotFound {
		return err
	}
	p.Txn.ExpectKeeper(handle, previous)
	if !slices.Contains(keeper.TemplateNames(), handle) {
		if len(keeper.TemplateNames()) >= maxTemplateNames {
			return status.Errorf(codes.ResourceExhausted, "the template has %d names, which is the most: delete some", maxTemplateNames)
		}
		if previous != nil {
			unname(p, previous, false, func(name string) bool { return name == handle })
		}
		keeper.Record.Kept.Names = append(keeper.Record.Kept.Names, handle)
	}
	p.Txn.PutSession(keeper)
	return nil
}

// unname takes names away. A template whose last has only moved is found by its digest until
// it goes, and one with a deadline, such as a build's step, keeps that.
func unname(p *lifecycle.Plan, keeper *store.Session, deleting bool, goes func(name string) bool) {
	kept := keeper.Record.GetKept()
	if kept.Names = slices.DeleteFunc(kept.Names, goes); len(kept.GetNames()) == 0 && (deleting || keeper.GetDeleteTime() == nil) {
		keeper.DeleteTime, kept.Published = timestamppb.New(time.Now().Add(namelessFor)), !deleting
	}
	p.Txn.PutSession(keeper)
}

// YieldNames has a keeper that is being recovered leave to others what they have taken since.
func (m *Manager) YieldNames(ctx context.Context, txn *store.Txn, keeper *store.Session) {
	taken := func(handle string) bool {
		other, _ := m.Store.Keeper(ctx, keeper.GetOrganisation(), handle)
		txn.ExpectKeeper(handle, other)
		return other != nil
	}
	kept := keeper.Record.GetKept()
	if kept.Names = slices.DeleteFunc(kept.Names, taken); taken(keeper.GetTemplateDigest()) || len(kept.GetNames()) == 0 {
		kept.Names, kept.Published, keeper.DeleteTime = nil, false, timestamppb.New(time.Now().Add(namelessFor))
	}
}

// DeleteTemplate removes a name, all tags of a bare name, or all names of a digest.
func (m *Manager) DeleteTemplate(ctx context.Context, org string, req *coppicev1.DeleteTemplateRequest) error {
	wanted := req.GetTemplate()
	_, err := m.Runner.Perform(ctx, idempotency.KeyOf(org, req), func(p *lifecycle.Plan) error {
		if !strings.HasPrefix(wanted, templatespec.DigestPrefix) {
			if err := templatespec.CheckName(wanted); err != nil {
				return err
			}
		}
		handles := []string{wanted}
		if !strings.Contains(wanted, ":") {
			if tags, err := m.Store.Tags(ctx, org, wanted); err != nil {
				return err
			} else if len(tags) > 0 {
				handles = tags
			}
		}
		done := map[string]bool{}
		for _, handle := range handles {
			keeper, err := m.Store.Keeper(ctx, org, handle)
			if err != nil {
				return err
			}
			if !done[keeper.GetId()] {
				unname(p, keeper, true, func(name string) bool { return handle == keeper.GetTemplateDigest() || slices.Contains(handles, name) })
			}
			done[keeper.GetId()] = true
		}
		return nil
	})
	return err
}
