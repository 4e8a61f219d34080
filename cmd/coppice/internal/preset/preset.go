// Package preset knows the hosts of well-known services, and where each takes a secret.
package preset

import (
	_ "embed"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"go.yaml.in/yaml/v3"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Preset is one service.
type Preset struct {
	About string `yaml:"about" json:"about"`
	Hosts []Host `yaml:"hosts" json:"hosts"`
}

// Host is one of a service's hosts, with the places where it takes a secret.
type Host struct {
	Name    string   `yaml:"name" json:"name"`
	Headers []string `yaml:"headers" json:"headers"`
	Basic   bool     `yaml:"basic" json:"basic"`
	Query   string   `yaml:"query" json:"query"`
}

//go:embed presets.yaml
var source string

// All returns the presets by name.
var All = sync.OnceValue(func() (presets map[string]Preset) {
	decoder := yaml.NewDecoder(strings.NewReader(source))
	decoder.KnownFields(true)
	if err := decoder.Decode(&presets); err != nil {
		panic(err)
	}
	return presets
})

// Names lists the presets in order.
func Names() []string { return slices.Sorted(maps.Keys(All())) }

func find(name string) (Preset, error) {
	preset, ok := All()[strings.ToLower(name)]
	if !ok {
		return Preset{}, fmt.Errorf("there is no preset %q: use one of %s", name, strings.Join(Names(), ", "))
	}
	return preset, nil
}

// Rules allows all of a preset's hosts.
func Rules(name string) ([]*coppicev1.HostRule, error) {
	preset, err := find(name)
	var rules []*coppicev1.HostRule
	for _, host := range preset.Hosts {
		rules = append(rules, &coppicev1.HostRule{Host: host.Name})
	}
	return rules, err
}

// Bindings are the places where a preset's service takes a secret.
func Bindings(name string) ([]*coppicev1.Binding, error) {
	preset, err := find(name)
	if err != nil {
		return nil, err
	}
	var bindings []*coppicev1.Binding
	for _, host := range preset.Hosts {
		bindings = append(bindings, host.Bindings()...)
	}
	if len(bindings) == 0 {
		return nil, fmt.Errorf("the preset %s takes no secret: give a session its hosts with `--allow @%[1]s`", name)
	}
	return bindings, nil
}

// Bindings are the places where the host takes a secret.
func (h Host) Bindings() (bindings []*coppicev1.Binding) {
	for _, header := range h.Headers {
		bindings = append(bindings, &coppicev1.Binding{Host: h.Name, Position: &coppicev1.Binding_Header{Header: header}})
	}
	if h.Basic {
		bindings = append(bindings, &coppicev1.Binding{Host: h.Name, Position: &coppicev1.Binding_BasicAuth{BasicAuth: true}})
	}
	if h.Query != "" {
		bindings = append(bindings, &coppicev1.Binding{Host: h.Name, Position: &coppicev1.Binding_QueryParameter{QueryParameter: h.Query}})
	}
	return bindings
}
