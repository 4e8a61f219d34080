package cli

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/textfile/textfiletest"
)

// What a flag shows can be typed, and means the same.
func FuzzFlags(f *testing.F) {
	for _, text := range []string{
		"GET,head *.Example.com:80,8443", "tcp://db.test:*", "192.0.2.0/24", "1.5GiB", "1e30", "100/1m", "5/d", "1/1.5 days", "user:a:b", "org", "K=V=,", "65535",
	} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		flags := func() []pflag.Value {
			return []pflag.Value{new(rulesFlag), new(sizeFlag), mostFlag{new(sizeFlag)}, new(rateFlag), new(scopeFlag), new(portsFlag), pairsFlag{}}
		}
		for i, flag := range flags() {
			// A preset is shown as its rules.
			if flag.Set(text) != nil || strings.HasPrefix(strings.TrimSpace(text), "@") {
				continue
			}
			again := flags()[i]
			require.NoError(t, again.Set(flag.String()), "%T shows %q", flag, flag)
			require.Equal(t, flag.String(), again.String())
		}
	})
}

func FuzzWhen(f *testing.F) {
	for _, text := range []string{"10m ago", "in 1 hour 30 minutes", "1.5d", "9:05:07,25", "2030-01-30", "2030-01-30t14:05:07.123-05:00", "99999999999w"} {
		f.Add(text)
	}
	now := time.Date(2030, 1, 31, 12, 0, 0, 0, time.FixedZone("", 2*60*60))
	f.Fuzz(func(t *testing.T, text string) {
		if span, ok := parseSpan(text); ok {
			past, _ := parseWhen(text+" ago", now, false)
			future, _ := parseWhen("in "+text, now, true)
			require.Positive(t, span)
			require.Equal(t, []time.Duration{-span, span}, []time.Duration{past.first.Sub(now), future.first.Sub(now)})
			shown, _ := parseSpan(formatSpan(span))
			require.InDelta(t, span, shown, float64(time.Second))
		}
		if when, ok := parseWhen(text, now, true); ok {
			require.WithinRange(t, when.last, when.first, when.first.Add(time.Second-1))
			again, _ := parseWhen(when.first.Format(time.RFC3339Nano), now, true)
			require.True(t, when.first.Equal(again.first), "%s is not %s", when.first, again.first)
		}
	})
}

func FuzzPlace(f *testing.F) {
	for _, arg := range []string{"box:", "box:a:b", "./a:b", "box@before:/etc/..", "box@12:30:a", "box@2030-01-30T14:05:07+02:00:/a", "box@12:30"} {
		f.Add(arg)
	}
	f.Fuzz(func(t *testing.T, arg string) {
		p := parsePlace(arg)
		require.True(t, filepath.IsLocal(p.name()) && !strings.Contains(p.name(), "/"), p.name())
		head := p.session
		if p.point != nil {
			head += "@" + *p.point
		}
		if rest, remote := strings.CutPrefix(arg, head+":"); p.session == "" {
			require.Equal(t, arg, p.path)
		} else {
			require.True(t, remote)
			require.Equal(t, cmp.Or(rest, "~"), p.path)
		}
	})
}

func FuzzPorts(f *testing.F) {
	for _, text := range []string{"80", ":80", "8080:080", "65536", "a.test:8443", "[::1]:1"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if local, remote, err := parsePorts(text); err == nil {
			require.NotZero(t, remote)
			require.True(t, strings.HasSuffix(text, fmt.Sprint(remote)))
			require.True(t, local == 0 || strings.HasPrefix(strings.TrimLeft(text, "0"), fmt.Sprint(local)))
		}
		if host, port, err := splitPort(text); err == nil && host != text {
			require.Contains(t, text, host)
			require.True(t, port > 0 && port < 1<<16 && strings.HasSuffix(text, fmt.Sprint(port)))
		}
	})
}

// However output is cut, the same is shown, and nothing but marks is missing from it.
func FuzzMarks(f *testing.F) {
	const start = markStart + "n;"
	f.Add("$ "+start+"ls\aout\x1b"+start+"\a"+start+"cut", uint8(2))
	f.Add("\x1b\x1b]7717;other;x\a", uint8(0))
	f.Fuzz(func(t *testing.T, output string, size uint8) {
		show := func(size int) (string, []string) {
			var shown strings.Builder
			var marks []string
			filter := markFilter{out: &shown, start: []byte(start), onMark: func(line string) { marks = append(marks, start+line+string(markEnd)) }}
			for piece := range slices.Chunk([]byte(output), size) {
				_, err := filter.Write(piece)
				require.NoError(t, err)
				require.Less(t, len(filter.held), len(start)+maxMark)
			}
			require.NoError(t, filter.flush())
			return shown.String(), marks
		}
		whole, marks := show(len(output) + 1)
		pieces, sameMarks := show(int(size) + 1)
		require.Equal(t, whole, pieces)
		require.Equal(t, marks, sameMarks)
		require.Len(t, output, len(whole)+len(strings.Join(marks, "")))
	})
}

func FuzzEscape(f *testing.F) {
	f.Add(hostile + "\x9b\u202e'\\")
	f.Fuzz(func(t *testing.T, text string) {
		shown := escape(text, "")
		require.True(t, utf8.ValidString(shown))
		require.False(t, strings.ContainsFunc(shown, unicode.IsControl))
	})
}

// These read policies and their inputs, and the certificates and credentials of own keys.
func FuzzTextFiles(f *testing.F) {
	f.Add("package p\n\ndecision := {\"verdict\": \"deny\", \"reason\": `n\u00e9e\nhere`}\n")
	path := filepath.Join(f.TempDir(), "text")
	f.Fuzz(func(t *testing.T, text string) {
		if len(text) > maxValue/8 {
			return
		}
		for how, saved := range textfiletest.OnWindows(text) {
			require.NoError(t, os.WriteFile(path, saved, 0o600))
			read, err := readText(path)
			require.NoError(t, err, how)
			require.Equal(t, text, string(read), how)
			small, err := readSmallText(path)
			require.Equal(t, strings.TrimSpace(text), small, how)
			require.Equal(t, small == "", err != nil, how)
		}
	})
}
