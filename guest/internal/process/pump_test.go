package process

import (
	"bytes"
	"io"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOneLateWriteDoesNotCountAsOutputThatContinues(t *testing.T) {
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer r.Close()
	defer w.Close()
	time.AfterFunc(lingerTime-lingerStep, func() { _, _ = w.WriteString("late") })

	var output bytes.Buffer
	p := pump{
		from: r, to: &output, total: new(atomic.Uint64), cutShort: new(atomic.Bool),
		busy: func() bool { return output.Len() == 0 }, filtering: func() bool { return false },
	}
	require.NoError(t, p.linger())
	assert.Equal(t, "late", output.String())
	assert.False(t, p.cutShort.Load())
}

func TestAFilterThatEndsWithTheWaitHasFinished(t *testing.T) {
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer r.Close()
	go func() {
		for err := error(nil); err == nil; time.Sleep(lingerStep / 2) {
			_, err = w.WriteString("line\n")
		}
	}()

	began := time.Now()
	p := pump{
		from: r, to: io.Discard, total: new(atomic.Uint64), cutShort: new(atomic.Bool), busy: func() bool { return false },
		filtering: func() bool {
			running := time.Since(began) < lingerTime
			if !running {
				_ = w.Close()
			}
			return running
		},
	}
	require.ErrorIs(t, p.linger(), io.EOF)
	assert.False(t, p.cutShort.Load())
}
