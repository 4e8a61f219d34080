package rows

import (
	"time"

	"github.com/coppice/coppice/bench/rig"
)

const (
	// The repository is of Go's own commands, some 4,000 files.
	makeRepository     = `cp -r go/src/cmd origin && cd origin && git init -q && git add . && git -c user.name=b -c user.email=b commit -qm all && git gc -q`
	checkoutAndCompile = `cd /home/user && export HOME=$PWD GOTMPDIR=$PWD GOTOOLCHAIN=local CGO_ENABLED=0 &&
		git -c safe.directory='*' clone -q --no-local origin work && go/bin/go build regexp encoding/json`
	clearCompile = `cd /home/user && rm -rf work .cache/go-build`
)

// compiler is the session whose files the baseline uses.
var compiler string

func compileInSession(b *rig.Bench) (sample, error) {
	id, err := b.WithGo(nil, makeRepository)
	compiler = id
	return func() (time.Duration, error) {
		if err := b.Exec(id, "sh", "-c", clearCompile); err != nil {
			return 0, err
		}
		return b.ThenPause(id, checkoutAndCompile)
	}, err
}

var runscCompile = series{"the same under runsc", func(b *rig.Bench) (sample, error) {
	root, err := b.Scratch()
	if err == nil {
		err = export(b, compiler, root)
	}
	if err != nil {
		return nil, err
	}
	sandbox, err := startBare(b, root)
	return func() (time.Duration, error) {
		if err := sandbox.exec("sh", "-c", clearCompile); err != nil {
			return 0, err
		}
		return rig.Timed(func() error { return sandbox.exec("sh", "-c", checkoutAndCompile) })
	}, err
}}
