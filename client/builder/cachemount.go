package builder

import (
	"context"
	"io"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// A cache mount's files are kept in a template between steps, so they are the organisation's own,
// encrypted, counted and available on every node. Each step works on a copy.
const cacheMountPrefix = CachePrefix + "mount-"

// loadCache copies a cache's files into dir, if there are any.
func (s *Stage) loadCache(ctx context.Context, name, dir string) (found bool, _ error) {
	// Without the cache, a build still shares files between its own steps.
	if s.b.NoCache && !s.b.storedCaches[name] {
		return false, nil
	}
	cache := &Stage{b: s.b, template: name}
	switch err := cache.start(ctx); status.Code(err) {
	case codes.OK:
		defer s.b.deleteSession(ctx, cache.session)
		return true, s.receive(ctx, dir, cache, "/"+mountedName)
	case codes.NotFound, codes.DataLoss:
		return false, nil
	default:
		return false, err
	}
}

// storeCache replaces a cache's files with those in dir.
func (s *Stage) storeCache(ctx context.Context, name, dir string) error {
	session, err := s.b.Client.Sessions.GetSession(ctx, &coppicev1.GetSessionRequest{Session: s.session})
	if err != nil {
		return err
	}
	old, err := s.b.Client.Templates.GetTemplate(ctx, &coppicev1.GetTemplateRequest{Template: name})
	if err != nil && status.Code(err) != codes.NotFound {
		return err
	}
	spec := s.cacheSpec(name)
	// The variable gives two caches with the same files different digests, so that each can be deleted.
	spec.Size, spec.Defaults.Env = session.GetSession().GetSize(), map[string]string{"CACHE": name}
	stored, err := s.b.Client.ImportTemplate(ctx, spec, func(ctx context.Context, w io.Writer) error { return s.Pack(ctx, w, dir, Filter{}) })
	if err != nil {
		return err
	}
	if s.b.storedCaches == nil {
		s.b.storedCaches = map[string]bool{}
	}
	s.b.storedCaches[name] = true
	if digest := old.GetTemplate().GetDigest(); digest != "" && digest != stored.GetDigest() {
		// If this fails, the old files expire by themselves.
		_, _ = s.b.Client.Templates.DeleteTemplate(ctx, &coppicev1.DeleteTemplateRequest{Template: digest})
	}
	return nil
}
