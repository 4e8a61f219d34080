package policy

import (
	"slices"
	"strings"
	"sync"

	"github.com/open-policy-agent/opa/v1/ast"
)

// functions are the only built-ins that a policy may call. None reads the network, files or the
// clock, so results are deterministic and can be cached. Functions that can produce huge outputs,
// such as numbers.range, are excluded too.
var functions = strings.Fields(`
	assign eq equal neq gt gte lt lte internal.member_2 internal.member_3 internal.template_string
	plus minus mul div rem abs ceil floor round and or intersection union
	count sum max min sort to_number format_int type_name
	is_array is_boolean is_null is_number is_object is_set is_string
	array.concat array.reverse array.slice
	object.filter object.get object.keys object.remove object.subset object.union
	concat contains endswith indexof lower replace split sprintf startswith substring upper
	trim trim_left trim_prefix trim_right trim_space trim_suffix
	strings.any_prefix_match strings.any_suffix_match strings.count
	glob.match glob.quote_meta regex.match regex.is_valid regex.split regex.find_n
	net.cidr_contains net.cidr_intersects net.cidr_is_valid
	base64.decode base64url.decode urlquery.decode json.is_valid json.unmarshal
	semver.compare semver.is_valid
`)

var capabilities = sync.OnceValue(func() *ast.Capabilities {
	allowed := ast.CapabilitiesForThisVersion()
	allowed.Builtins = slices.DeleteFunc(allowed.Builtins, func(function *ast.Builtin) bool {
		return !slices.Contains(functions, function.Name)
	})
	allowed.AllowNet = []string{} // Nil would mean every host.
	return allowed
})
