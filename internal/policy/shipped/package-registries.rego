# Downloads from the public package registries, and no other egress.
package coppice.package_registries

registries := {
	"crates.io", "index.crates.io", "static.crates.io",
	"deb.debian.org", "security.debian.org",
	"proxy.golang.org", "sum.golang.org",
	"registry.npmjs.org", "registry.yarnpkg.com",
	"pypi.org", "files.pythonhosted.org",
}

decision := deny($"{input.host} is not a package registry") if {
	not input.host in registries
} else := deny("a registry is reached by HTTP or HTTPS, on the usual port") if {
	input.action != "lookup"
	not web
} else := deny("packages may be downloaded, but nothing may be sent") if {
	input.action == "request"
	not download
} else := {"verdict": "allow", "rule": "package-registries"}

web if {
	input.port in {80, 443}
	not input.opaque
}

download if {
	input.method in {"GET", "HEAD"}
	not input.websocket
}

deny(reason) := {"verdict": "deny", "rule": "package-registries", "reason": reason}
