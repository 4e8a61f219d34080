package builder

import (
	"archive/tar"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/moby/patternmatcher"
)

// Filter chooses among the files under a directory. Its zero value passes them all.
type Filter struct {
	// base is the directory's name, from where the patterns begin.
	base             string
	include, exclude *patternmatcher.PatternMatcher
}

// compile takes patterns as in .dockerignore. It returns nil for none.
func compile(patterns ...string) (*patternmatcher.PatternMatcher, error) {
	if len(patterns) == 0 {
		return nil, nil
	}
	// The library detects some invalid patterns only while matching, and would then match nothing.
	for _, pattern := range patterns {
		if _, err := patternmatcher.MatchesOrParentMatches("any", []string{strings.TrimLeft(pattern, "! \t")}); err != nil {
			return nil, fmt.Errorf("the pattern %q: %w; folders are separated by /", pattern, err)
		}
	}
	return patternmatcher.New(patterns)
}

// covers reports whether compiled patterns match a file, or a directory that it is in.
func covers(patterns *patternmatcher.PatternMatcher, name string) bool {
	if patterns == nil || name == "." {
		return false
	}
	matched, _ := patterns.MatchesOrParentMatches(name) // compile has tried the patterns.
	return matched
}

func (f Filter) passesAll() bool { return f.include == nil && f.exclude == nil }

func (f Filter) passes(name string) bool {
	// The pattern to include is what follows base.
	return (f.include == nil || covers(f.include, path.Clean(name))) && !covers(f.exclude, path.Join(".", f.base, name))
}

// prunes reports that neither a file nor anything under it can pass.
func (f Filter) prunes(name string) bool {
	return covers(f.exclude, path.Join(f.base, name)) && !f.exclude.Exclusions()
}

// matches drops the excluded ones from the names that a pattern with wildcards has matched.
func (f Filter) matches(pattern string, names []string) []string {
	if f.base != "" || !strings.ContainsAny(pattern, wildcards) {
		return names
	}
	return slices.DeleteFunc(names, func(name string) bool { return !f.passes(path.Base(name)) })
}

// selector filters the entries of a walk. A directory that does not pass is kept back, and written
// only if something in it does.
type selector struct {
	filter Filter
	write  func(*tar.Header) error
	held   []*tar.Header
}

func (f Filter) selector(write func(*tar.Header) error) *selector {
	return &selector{filter: f, write: write}
}

// offer writes a header if it passes.
func (s *selector) offer(header *tar.Header) (passed bool, _ error) {
	s.held = slices.DeleteFunc(s.held, func(dir *tar.Header) bool {
		name := path.Clean(dir.Name)
		return name != "." && !strings.HasPrefix(header.Name, name+"/")
	})
	if !s.filter.passes(header.Name) {
		if header.Typeflag == tar.TypeDir {
			s.held = append(s.held, header)
		}
		return false, nil
	}
	for _, next := range append(s.held, header) {
		if err := s.write(next); err != nil {
			return false, err
		}
	}
	s.held = nil
	return true, nil
}
