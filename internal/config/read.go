package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"

	"github.com/docker/go-units"
	"go.yaml.in/yaml/v3"
)

// origins maps a setting's dotted name to the file and line, or the variable, that set it.
type origins map[string]string

// Read returns validated settings. The environment overrides the file at path, which overrides the
// defaults. An empty path means no file.
func Read(path string) (Config, error) {
	c, given := Default(), origins{}
	if path != "" {
		if err := c.decode(path, given); err != nil {
			return c, err
		}
	}
	if err := c.override(os.Environ(), given); err != nil {
		return c, err
	}
	return c, given.locate(c.problems())
}

// Load applies the file at path to c, and validates the result.
func (c *Config) Load(path string) error {
	given := origins{}
	if err := c.decode(path, given); err != nil {
		return err
	}
	return given.locate(c.problems())
}

// Check returns an error if any setting is invalid.
func (c *Config) Check() error { return origins{}.locate(c.problems()) }

var (
	unknownField = regexp.MustCompile(`field (\S+) not found in type \S+`)
	wrongType    = regexp.MustCompile(`cannot unmarshal .* into (.+)`)
)

// reword rewrites a YAML error in terms of settings instead of Go types.
func reword(err error) string {
	text := unknownField.ReplaceAllString(strings.TrimPrefix(err.Error(), "yaml: unmarshal errors:\n  "), "there is no setting $1 here")
	return wrongType.ReplaceAllStringFunc(text, func(found string) string {
		return "the value is not " + describe(wrongType.FindStringSubmatch(found)[1])
	})
}

func describe(goType string) string {
	switch goType {
	case "time.Duration":
		return "a time such as 30s or 48h"
	case "config.Bytes":
		return "a size such as 512MiB"
	case "[]string":
		return "a list such as [a, b]"
	case "bool":
		return "true or false"
	case "int", "uint32", "float64":
		return "a number, without quotes, that the setting can hold"
	case "string":
		return "a single text"
	}
	return "YAML that fits the setting, such as {key: value}"
}

func (c *Config) decode(path string, given origins) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return fmt.Errorf("read the configuration: %w", err)
	}
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	decoder.KnownFields(true)
	if err := decoder.Decode(c); err != nil && !errors.Is(err, io.EOF) {
		return fmt.Errorf("%s: %s", path, reword(err))
	}
	var tree, more yaml.Node
	if decoder.Decode(&more) == nil && len(more.Content[0].Content) > 0 {
		return fmt.Errorf("%s: line %d: a second document would be ignored: remove the ---", path, more.Line)
	}
	if yaml.Unmarshal(text, &tree) == nil && len(tree.Content) > 0 {
		given.record(path, "", tree.Content[0])
	}
	return nil
}

func (o origins) record(path, prefix string, section *yaml.Node) {
	for i := 0; section.Kind == yaml.MappingNode && i < len(section.Content); i += 2 {
		key := section.Content[i]
		o[prefix+key.Value] = fmt.Sprintf("%s: line %d", path, key.Line)
		o.record(path, prefix+key.Value+".", section.Content[i+1])
	}
}

// locate joins problems into an error, and prefixes each with the origin of the first setting that
// it mentions.
func (o origins) locate(problems []string) error {
	var all []error
	for _, problem := range problems {
		for word := range strings.FieldsFuncSeq(problem, func(r rune) bool { return strings.ContainsRune(" ,:()", r) }) {
			if origin := o[word]; origin != "" && strings.ContainsAny(word, "._") {
				problem = origin + ": " + problem
				break
			}
		}
		all = append(all, errors.New(problem))
	}
	return errors.Join(all...)
}

// Bytes is a size, written as a number or with a unit, such as 512MiB.
type Bytes uint64

// UnmarshalYAML implements yaml.Unmarshaler.
func (b *Bytes) UnmarshalYAML(node *yaml.Node) error {
	size, err := units.RAMInBytes(node.Value)
	if err != nil || size < 0 {
		return fmt.Errorf("line %d: %q is not a size such as 512MiB", node.Line, node.Value)
	}
	*b = Bytes(size)
	return nil
}
