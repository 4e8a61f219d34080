//go:build long

package agents

import "testing"

const interpreter = "code-interpreter-v1"

func TestE2BCodeInterpreters(t *testing.T) {
	r := newRig(t)
	r.coppice("template", "build", interpreter)
	requirePassed(t, r.python("testdata/interpreter.py"))
	requirePassed(t, r.node("testdata/interpreter.mjs"))
}
