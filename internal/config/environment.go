package config

import (
	"bytes"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// envPrefix starts an environment variable that overrides a setting. Two underscores stand for a
// dot, because single ones occur in the names of settings and in the clients' variables.
const envPrefix = "COPPICE__"

var errNoSetting = errors.New("there is no such setting")

func (c *Config) override(environment []string, given origins) error {
	var problems []error
	// Sort by name, so that a whole section is set before its individual settings.
	name := func(variable string) string { return variable[:strings.IndexByte(variable+"=", '=')] }
	for _, variable := range slices.SortedFunc(slices.Values(environment), func(a, b string) int { return strings.Compare(name(a), name(b)) }) {
		rest, ok := strings.CutPrefix(variable, envPrefix)
		if !ok {
			continue
		}
		key, text, _ := strings.Cut(rest, "=")
		path := strings.Split(strings.ToLower(key), "__")
		// An environment file saved on Windows leaves a carriage return on each value.
		if err := set(reflect.ValueOf(c).Elem(), path, strings.TrimRight(text, "\r\n")); err != nil {
			problems = append(problems, fmt.Errorf("%s: %w", name(variable), err))
		}
		for i := range path {
			given[strings.Join(path[:i+1], ".")] = name(variable)
		}
	}
	return errors.Join(problems...)
}

// set assigns text to the field of value at path. A string takes the text as it is; for other types
// it is parsed as YAML.
func set(value reflect.Value, path []string, text string) error {
	switch kind := value.Kind(); {
	case len(path) == 0 && kind == reflect.String:
		value.SetString(text)
		return nil
	case len(path) == 0 && kind == reflect.Interface && !strings.HasPrefix(text, "[") && !strings.HasPrefix(text, `"`):
		// A plugin's setting may be a password, which must not be parsed for YAML's comments and
		// keys.
		return (&yaml.Node{Kind: yaml.ScalarNode, Value: text}).Decode(value.Addr().Interface())
	case len(path) == 0:
		decoder := yaml.NewDecoder(bytes.NewReader([]byte("---\n" + text)))
		decoder.KnownFields(true)
		if decoder.Decode(value.Addr().Interface()) != nil {
			// The library's error would quote the value, which may be a secret.
			return fmt.Errorf("the value is not %s", describe(value.Type().String()))
		}
		return nil
	case kind == reflect.Map:
		if value.IsNil() {
			value.Set(reflect.MakeMap(value.Type()))
		}
		key, item := reflect.ValueOf(path[0]), reflect.New(value.Type().Elem()).Elem()
		if old := value.MapIndex(key); old.IsValid() {
			item.Set(old)
		}
		defer value.SetMapIndex(key, item)
		return set(item, path[1:], text)
	case kind == reflect.Struct:
		for field, part := range value.Fields() {
			if field.Tag.Get("yaml") == path[0] {
				return set(part, path[1:], text)
			}
		}
	}
	return errNoSetting
}
