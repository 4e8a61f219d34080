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

// envPrefix begins a variable that is a setting. Two underscores stand for a dot, since
// names have single ones, and so do the variables of clients.
const envPrefix = "COPPICE__"

var errNoSetting = errors.New("there is no such setting")

func (c *Config) override(environment []string, given origins) error {
	var problems []error
	// By name, so that a section comes before its parts.
	name := func(variable string) string { return variable[:strings.IndexByte(variable+"=", '=')] }
	for _, variable := range slices.SortedFunc(slices.Values(environment), func(a, b string) int { return strings.Compare(name(a), name(b)) }) {
		rest, ok := strings.CutPrefix(variable, envPrefix)
		if !ok {
			continue
		}
		key, text, _ := strings.Cut(rest, "=")
		path := strings.Split(strings.ToLower(key), "__")
		// A file of variables that was saved on Windows leaves a carriage return on each.
		if err := set(reflect.ValueOf(c).Elem(), path, strings.TrimRight(text, "\r\n")); err != nil {
			problems = append(problems, fmt.Errorf("%s: %w", name(variable), err))
		}
		for i := range path {
			given[strings.Join(path[:i+1], ".")] = name(variable)
		}
	}
	return errors.Join(problems...)
}

// set gives a value's part the text: a string as it is, and all else as YAML.
func set(value reflect.Value, path []string, text string) error {
	switch kind := value.Kind(); {
	case len(path) == 0 && kind == reflect.String:
		value.SetString(text)
		return nil
	case len(path) == 0 && kind == reflect.Interface && !strings.HasPrefix(text, "[") && !strings.HasPrefix(text, `"`):
		// A plugin's setting may be a password, in which YAML would find comments and keys.
		return (&yaml.Node{Kind: yaml.ScalarNode, Value: text}).Decode(value.Addr().Interface())
	case len(path) == 0:
		decoder := yaml.NewDecoder(bytes.NewReader([]byte("---\n" + text)))
		decoder.KnownFields(true)
		if decoder.Decode(value.Addr().Interface()) != nil {
			// The library's own words would quote the value.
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
