package builder

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
)

// checkSources refuses the sources of a COPY or an ADD that cannot be read.
func checkSources(command instructions.Command) error {
	switch c := command.(type) {
	case *instructions.CopyCommand:
		if slices.ContainsFunc(c.SourcePaths, isURL) {
			return errors.New("COPY takes no URL: use ADD")
		}
	case *instructions.AddCommand:
		for _, source := range c.SourcePaths {
			if gitSource.MatchString(source) {
				if err := checkRepository(source); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// files resolves a --from, or without one returns the build's context.
func (s *dockerStage) files(ctx context.Context, from string) (Source, error) {
	if from == "" {
		return s.build.Context, nil
	}
	if named := s.build.find(from, len(s.build.stages)); named >= s.number {
		return nil, fmt.Errorf("the stage %q must come before the one that reads it", from)
	}
	return s.build.source(ctx, from, s.number)
}

func (s *dockerStage) copy(ctx context.Context, c *instructions.CopyCommand) error {
	how := Copy{Patterns: c.SourcePaths, Destination: c.DestPath, Owner: c.Chown, Mode: c.Chmod, Parents: c.Parents, Exclude: c.ExcludePatterns}
	if len(c.SourcePaths) > 0 {
		from, err := s.files(ctx, c.From)
		if err != nil {
			return err
		}
		if err := s.Copy(ctx, from, how); err != nil {
			return err
		}
	}
	return s.copyDocuments(ctx, c.SourceContents, how)
}

func (s *dockerStage) add(ctx context.Context, c *instructions.AddCommand) error {
	if c.Checksum != "" && (len(c.SourcePaths) != 1 || !isURL(c.SourcePaths[0])) {
		return errors.New("ADD --checksum needs one source, which is a URL")
	}
	how := Copy{Destination: c.DestPath, Owner: c.Chown, Mode: c.Chmod, Exclude: c.ExcludePatterns}
	// A step takes one URL, or all the local files up to the next.
	for sources := c.SourcePaths; len(sources) > 0; {
		from, count := s.build.Context, slices.IndexFunc(sources, isURL)
		if count < 0 {
			count = len(sources)
		}
		how.Patterns, how.Extract = sources[:count], valueOr(c.Unpack, count > 0)
		if count == 0 {
			remote, err := s.remote(sources[0], c)
			if err != nil {
				return err
			}
			from, how.Patterns = remote, []string{remote.name}
		}
		if err := s.Copy(ctx, from, how); err != nil {
			return err
		}
		sources = sources[len(how.Patterns):]
	}
	return s.copyDocuments(ctx, c.SourceContents, how)
}

func (s *dockerStage) remote(address string, c *instructions.AddCommand) (*download, error) {
	if gitSource.MatchString(address) {
		return s.b.newClone(address, c.Checksum, valueOr(c.KeepGitDir, false))
	}
	return s.b.newDownload(address, c.Checksum)
}

func (s *dockerStage) copyDocuments(ctx context.Context, documents []instructions.SourceContent, how Copy) error {
	for _, d := range documents {
		if err := s.Copy(ctx, document{d.Path, d.Data}, Copy{Patterns: []string{d.Path}, Destination: how.Destination, Owner: how.Owner, Mode: how.Mode}); err != nil {
			return err
		}
	}
	return nil
}
