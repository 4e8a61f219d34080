package config

import (
	"os"
	"reflect"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"
)

// names lists the settings under a prefix. NAME stands for a map key that the operator chooses.
func names(prefix string, kind reflect.Type) (all []string) {
	switch {
	case kind.Kind() == reflect.Struct:
		for field := range kind.Fields() {
			all = append(all, names(prefix+"."+field.Tag.Get("yaml"), field.Type)...)
		}
		return all
	case kind.Kind() == reflect.Map && (kind.Elem().Kind() == reflect.Struct || kind.Elem().Kind() == reflect.Map):
		return names(prefix+".NAME", kind.Elem())
	}
	return []string{prefix[1:]}
}

func TestTheReferenceHasARowForEverySetting(t *testing.T) {
	page, err := os.ReadFile("../../docs/configuration.md")
	require.NoError(t, err)
	var listed []string
	for _, cell := range regexp.MustCompile("(?m)^\\| `[^|]+").FindAll(page, -1) {
		for _, name := range regexp.MustCompile("`([^`]+)`").FindAllSubmatch(cell, -1) {
			listed = append(listed, string(name[1]))
		}
	}
	require.ElementsMatch(t, names("", reflect.TypeFor[Config]()), listed)
}
