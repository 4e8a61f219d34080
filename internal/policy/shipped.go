package policy

import (
	"embed"
	"strings"
	"sync"
)

//go:embed shipped/*.rego
var shippedFiles embed.FS

// Shipped returns the Rego of the policies that come with Coppice, by name. The names start with
// "@", which users' names cannot. Sessions store these names, so none may be removed.
var Shipped = sync.OnceValue(func() map[string]string {
	sources := map[string]string{}
	// Reading embedded files cannot fail.
	entries, _ := shippedFiles.ReadDir("shipped")
	for _, entry := range entries {
		source, _ := shippedFiles.ReadFile("shipped/" + entry.Name())
		sources["@"+strings.TrimSuffix(entry.Name(), ".rego")] = string(source)
	}
	return sources
})
