// Package templatespec holds the rules for templates' defaults, which the scheduler, the nodes and
// the builders share.
package templatespec

import (
	"cmp"
	"maps"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// StartEnv returns the build-only variables that a start command or a ready check gets: those
// that its session does not set itself.
func StartEnv(buildEnv, sessionEnv map[string]string) map[string]string {
	env := map[string]string{}
	for name, value := range buildEnv {
		if _, set := sessionEnv[name]; !set {
			env[name] = value
		}
	}
	return env
}

// Override returns a copy of defaults in which the fields that are set in over take precedence.
func Override(defaults, over *coppicev1.TemplateDefaults) *coppicev1.TemplateDefaults {
	merged := &coppicev1.TemplateDefaults{
		Env: map[string]string{}, User: cmp.Or(over.GetUser(), defaults.GetUser()), Workdir: cmp.Or(over.GetWorkdir(), defaults.GetWorkdir()),
		StartArgs: defaults.GetStartArgs(), ReadyArgs: defaults.GetReadyArgs(), ReadyTimeout: cmp.Or(over.GetReadyTimeout(), defaults.GetReadyTimeout()),
		OnBuild: defaults.GetOnBuild(),
	}
	maps.Copy(merged.Env, defaults.GetEnv())
	maps.Copy(merged.Env, over.GetEnv())
	merged.BuildEnv = StartEnv(defaults.GetBuildEnv(), over.GetEnv())
	maps.Copy(merged.BuildEnv, over.GetBuildEnv())
	// A new start command drops the old one's ready check.
	if len(over.GetStartArgs()) > 0 {
		merged.StartArgs, merged.ReadyArgs = over.GetStartArgs(), nil
	}
	if len(over.GetReadyArgs()) > 0 {
		merged.ReadyArgs = over.GetReadyArgs()
	}
	if len(over.GetOnBuild()) > 0 {
		merged.OnBuild = over.GetOnBuild()
	}
	return merged
}
