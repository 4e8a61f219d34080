package policy

import (
	"context"
	"crypto/sha256"
	_ "embed"
	"fmt"
	"slices"
	"strings"
	"sync"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/open-policy-agent/opa/v1/ast"
	"github.com/open-policy-agent/opa/v1/rego"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	maxSource = 256 << 10
	maxCached = 128
)

var (
	//go:embed builtin.rego
	builtinSource  string
	builtinPackage = ast.MustParseRef("data.coppice.builtin")

	compiled, _ = lru.New[[sha256.Size]byte, *Policy](maxCached) // Fails only for a size of zero.

	builtin = sync.OnceValue(func() *Policy {
		query, err := prepare(context.Background(), builtinPackage, networkRule)
		if err != nil {
			panic(err)
		}
		return &Policy{queries: map[string]rego.PreparedEvalQuery{networkRule: query}}
	})
)

// Builtin returns the default policy, which allows the hosts in a session's rules.
func Builtin() *Policy { return builtin() }

// Compile compiles a Rego module that defines `decision` or another decision rule. Errors are
// INVALID_ARGUMENT, and include line numbers.
func Compile(ctx context.Context, source string) (*Policy, error) {
	if len(source) > maxSource {
		return nil, status.Errorf(codes.InvalidArgument, "the policy has %d bytes, and the limit is %d", len(source), maxSource)
	}
	digest := sha256.Sum256([]byte(source))
	if policy, ok := compiled.Get(digest); ok {
		return policy, nil
	}
	policy, err := compile(ctx, strings.ReplaceAll(strings.TrimPrefix(source, "\ufeff"), "\r\n", "\n"))
	if err != nil {
		return nil, status.Errorf(codes.InvalidArgument, "the policy does not compile: %v", err)
	}
	compiled.Add(digest, policy)
	return policy, nil
}

func compile(ctx context.Context, source string) (*Policy, error) {
	module, err := ast.ParseModuleWithOpts("policy.rego", source, ast.ParserOptions{Capabilities: capabilities()})
	if err != nil {
		return nil, err
	}
	path := module.Package.Path
	if path.HasPrefix(builtinPackage) {
		return nil, fmt.Errorf("policy.rego:%d: the package coppice.builtin is taken; use another name", module.Package.Location.Row)
	}
	policy := &Policy{queries: map[string]rego.PreparedEvalQuery{}}
	for _, name := range []string{networkRule, ruleFor(Command), ruleFor(File), ruleFor(Lifecycle), ruleFor(Tool)} {
		if !slices.ContainsFunc(module.Rules, func(rule *ast.Rule) bool { return rule.Head.Ref()[0].String() == name }) {
			continue
		}
		if policy.queries[name], err = prepare(ctx, path, name, rego.ParsedModule(module)); err != nil {
			return nil, err
		}
	}
	if len(policy.queries) == 0 {
		return nil, fmt.Errorf(`policy.rego:%d: the package needs a rule such as decision := {"verdict": "allow"}`, module.Package.Location.Row)
	}
	return policy, nil
}

func prepare(ctx context.Context, path ast.Ref, rule string, options ...func(*rego.Rego)) (rego.PreparedEvalQuery, error) {
	return rego.New(append(options,
		rego.Query(path.Append(ast.StringTerm(rule)).String()),
		rego.Module("builtin.rego", builtinSource),
		rego.Capabilities(capabilities()),
		// Otherwise a deny rule would be skipped silently when a function in it fails.
		rego.StrictBuiltinErrors(true),
	)...).PrepareForEval(ctx)
}
