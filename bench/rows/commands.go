package rows

import (
	"cmp"
	_ "embed"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/coppice/coppice/bench/e2b"
	"github.com/coppice/coppice/bench/rig"
	"github.com/coppice/coppice/client"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

//go:embed spawn.py
var spawnScript string

// spawnedInside is the floor of a command: a process that is already in a session starts the program.
func spawnedInside(args ...string) series {
	return series{strings.Join(args, " ") + ", spawned inside", func(b *rig.Bench) (sample, error) {
		id, err := b.Subject(0, nil)
		if err != nil {
			return nil, err
		}
		stdin, requests := io.Pipe()
		times, stdout := io.Pipe()
		b.Later(requests.Close)
		go func() {
			spawner := &v1.Command{Args: append([]string{"python3", "-c", spawnScript}, args...)}
			_, err := b.Run(b.Ctx, id, spawner, client.Streams{Stdin: stdin, Stdout: stdout, Stderr: os.Stderr})
			stdin.CloseWithError(err)
			stdout.CloseWithError(cmp.Or(err, io.ErrUnexpectedEOF))
		}()
		return func() (took time.Duration, err error) {
			if _, err = fmt.Fprintln(requests); err == nil {
				_, err = fmt.Fscanln(times, &took)
			}
			return took, err
		}, nil
	}}
}

// inSDK times Python code that uses E2B's SDK.
func inSDK(code string) setup {
	return func(b *rig.Bench) (sample, error) {
		sdk, err := e2b.Start(b.Ctx, b.Stack)
		if err != nil {
			return nil, err
		}
		b.Later(sdk.Close)
		return func() (time.Duration, error) { return sdk.Run(code) }, nil
	}
}
