# The built-in policy allows what a session's rules name, and nothing else. A
# user's policy reads its answer as data.coppice.builtin.decision. To a ceiling
# that answer is no objection, since the session's own policy is asked as well.
package coppice.builtin

decision := {"verdict": "allow", "rule": "default"} if {
	input.ceiling
} else := allow(for_host[0]) if {
	input.action == "lookup"
} else := allow(for_port[0]) if {
	input.action == "connect"
} else := allow(for_method[0]) if {
	input.action == "request"
} else := deny("default", sprintf("%v is not an action that the built-in policy knows", [action])) if {
	not action in {"lookup", "connect", "request"}
} else := deny(name(for_port[0]), sprintf("only %s may be sent to %s, not %s", [concat(", ", methods), input.host, input.method])) if {
	input.action == "request"
	methods := {method | some rule in for_port; some method in rule.methods}
} else := deny(name(for_host[0]), sprintf("port %v of %s is not allowed", [input.port, input.host])) if {
	count(for_host) > 0
} else := deny("default", sprintf("%s is not among the hosts that this session may reach", [host]))

# These avoid object.get(input, ...), which would count as reading the path.
default action := "nothing"

action := input.action

default host := "the host"

host := input.host

default opaque := false

opaque := input.opaque

for_host := [rule | some rule in input.rules; covers(rule.host)]

for_port := [rule |
	some rule in for_host
	input.port in listed(rule, "ports", [80, 443])
	object.get(rule, "opaque", false) == opaque
]

for_method := [rule | some rule in for_port; input.method in listed(rule, "methods", [input.method])]

# A list that is absent or empty means its default.
listed(rule, key, fallback) := rule[key] if {
	count(rule[key]) > 0
} else := fallback

covers(pattern) if pattern == input.host

covers("*") if not is_address

covers(pattern) if {
	startswith(pattern, "*.")
	endswith(input.host, trim_prefix(pattern, "*"))
	not is_address
}

covers(pattern) if {
	contains(pattern, "/")
	is_address
	net.cidr_contains(pattern, input.host)
}

is_address if net.cidr_is_valid(concat("/", [input.host, "32"]))

name(rule) := concat(" ", [object.get(rule, "source", "allow"), rule.host])

allow(rule) := {"verdict": "allow", "rule": name(rule)}

deny(rule, reason) := {"verdict": "deny", "rule": rule, "reason": reason}
