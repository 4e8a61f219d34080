package policy

import (
	"embed"
	"strings"
	"sync"
)

//go:embed shipped/*.rego
var shippedFiles embed.FS

// Shipped returns the Rego of the policies that come with Coppice, by name. The names
// begin with "@", as no user's can. Sessions keep them, so none may be taken away.
var Shipped = sync.OnceValue(func() map[string]string {
	sources := map[string]string{}
	// What is embedded can be read.
	entries, _ := shippedFiles.ReadDir("shipped")
	for _, entry := range entries {
		source, _ := shippedFiles.ReadFile("shipped/" + entry.Name())
		sources["@"+strings.TrimSuffix(entry.Name(), ".rego")] = string(source)
	}
	return sources
})
