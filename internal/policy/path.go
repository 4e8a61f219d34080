package policy

import (
	"context"

	"github.com/open-policy-agent/opa/v1/ast"
	"github.com/open-policy-agent/opa/v1/rego"
	"github.com/open-policy-agent/opa/v1/topdown"
)

// ReadsPath reports whether either policy looks at `input.path` on its way to a decision about a
// request. If neither does, they decide the same for every path. In doubt it reports true.
func (e Evaluator) ReadsPath(ctx context.Context, input map[string]any) bool {
	return e.Session.readsPath(ctx, input) || e.Ceiling.readsPath(ctx, ceilingInput(input))
}

func (p *Policy) readsPath(ctx context.Context, input map[string]any) bool {
	if p == Builtin() || !p.HasRuleFor(input["action"]) {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, timeLimit)
	defer cancel()
	var tracer pathTracer
	// The rule index would compare the path without evaluating an expression.
	_, err := p.queries[networkRule].Eval(ctx, rego.EvalInput(input), rego.EvalQueryTracer(&tracer), rego.EvalRuleIndexing(false))
	return err != nil || tracer.read
}

// pathTracer watches for an expression that could read the path: one with `input.path`, with a
// computed key of the input, or with the input as a whole. The compiler has by then resolved imports,
// and moved the references in rules' heads into their bodies.
type pathTracer struct{ read bool }

func (*pathTracer) Enabled() bool               { return true }
func (*pathTracer) Config() topdown.TraceConfig { return topdown.TraceConfig{} }

func (t *pathTracer) TraceEvent(event topdown.Event) {
	if expression, ok := event.Node.(*ast.Expr); ok && !t.read {
		ast.WalkRefs(expression, func(ref ast.Ref) bool {
			t.read = t.read || coversPath(ref)
			return t.read
		})
	}
}

func coversPath(ref ast.Ref) bool {
	if !ref.HasPrefix(ast.InputRootRef) {
		return false
	}
	if len(ref) == 1 {
		return true
	}
	key, constant := ref[1].Value.(ast.String)
	return !constant || key == "path"
}
