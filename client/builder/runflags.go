package builder

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
)

// maxMounts is how many mounts a RUN may have.
const maxMounts = 64

// notInSecretName matches what a secret's id in a Dockerfile may have, and its name in Coppice may not.
var notInSecretName = regexp.MustCompile(`\W`)

// mounts resolves a RUN's --mount flags, with those that lie under others last.
func (s *dockerStage) mounts(ctx context.Context, command *instructions.RunCommand) (all []mount, _ error) {
	for _, flag := range instructions.GetMounts(command) {
		m := mount{ReadOnly: flag.ReadOnly, Bytes: flag.SizeLimit, UID: int(valueOr(flag.UID, 0)), GID: int(valueOr(flag.GID, 0))}
		if flag.Target != "" {
			m.Target = s.absolute(flag.Target)
		}
		var err error
		switch flag.Type {
		case instructions.MountTypeSSH:
			if flag.Required {
				return nil, errors.New("RUN --mount=type=ssh is not supported: use HTTPS with a secret")
			}
			s.b.logf("  (no SSH agent is mounted)")
			continue
		case instructions.MountTypeSecret:
			if err := s.describeSecret(&m, flag); err != nil {
				return nil, err
			} else if m.Secret == "" {
				continue
			}
		default:
			err = s.describeFiles(ctx, &m, flag)
		}
		if err != nil {
			return nil, err
		} else if m.Target == "/" {
			return nil, errors.New("nothing can be mounted at /: set another target, or a WORKDIR")
		}
		all = append(all, m)
	}
	slices.SortStableFunc(all, func(a, b mount) int { return strings.Compare(a.Target, b.Target) })
	return all, nil
}

func valueOr[T any](value *T, fallback T) T {
	if value == nil {
		return fallback
	}
	return *value
}

// describeFiles completes a bind mount, a cache or a tmpfs.
func (s *dockerStage) describeFiles(ctx context.Context, m *mount, flag *instructions.Mount) (err error) {
	// As in BuildKit, a mount without a target is at the working directory.
	m.Target = cmp.Or(m.Target, s.absolute("."))
	if flag.Type == instructions.MountTypeBind || (flag.Type == instructions.MountTypeCache && flag.From != "") {
		if m.from, err = s.files(ctx, flag.From); err != nil {
			return err
		}
		m.Path = cmp.Or(flag.Source, "/")
		if m.Key, err = keyOf(ctx, m.from, m.selection()); err != nil {
			return err
		}
	}
	if flag.Type == instructions.MountTypeCache {
		m.Mode = uint32(valueOr(flag.Mode, 0o755))
		m.Cache = cacheMountPrefix + cacheKey(cmp.Or(flag.CacheID, path.Clean(flag.Target)), m.UID, m.GID, m.Mode, flag.Source, m.Key)
	}
	return nil
}

// describeSecret completes the mount of a secret, unless that is optional and the build lacks it.
func (s *dockerStage) describeSecret(m *mount, flag *instructions.Mount) error {
	id := cmp.Or(flag.Source, flag.CacheID, path.Base(flag.Target))
	name, granted := notInSecretName.ReplaceAllString(id, "_"), s.b.Spec.GetEgress().GetSecrets()
	if !slices.Contains(granted, name) {
		similar := slices.IndexFunc(granted, func(other string) bool { return strings.EqualFold(other, name) })
		if similar < 0 && flag.Required {
			return fmt.Errorf("the secret %q is required: build with --secret %s", id, name)
		} else if similar < 0 {
			s.b.logf("  (the secret %q is not mounted, since the build has no --secret %s)", id, name)
			return nil
		}
		name = granted[similar]
	}
	m.Secret, m.ReadOnly, m.Mode = name, true, uint32(valueOr(flag.Mode, 0o400))
	if flag.Env != nil {
		m.Variable = cmp.Or(*flag.Env, id)
	} else {
		m.Target = cmp.Or(m.Target, path.Join("/run/secrets", path.Base(id)))
	}
	return nil
}
