//go:build long

package agents

import (
	"context"
	"io"
	"testing"

	"github.com/coppice/coppice/internal/baseimage"
)

const interpreter = "code-interpreter-v1"

func init() {
	prepare = func() error {
		_, _, err := baseimage.EnsureVariant(context.Background(), baseimage.CacheDir, interpreter, io.Discard)
		return err
	}
}

func TestE2BCodeInterpreters(t *testing.T) {
	r := newRig(t)
	r.coppice("template", "build", interpreter)
	requirePassed(t, r.python("testdata/interpreter.py"))
	requirePassed(t, r.node("testdata/interpreter.mjs"))
}
