package scrub

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"errors"
	"flag"
	"html"
	"io"
	"math/rand/v2"
	"net/url"
	"os"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/gobwas/ws"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

const secret = "s3cret/+ &\"é-0123456789"

var stars = strings.Repeat("*", len(secret))

func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1")
	os.Exit(m.Run())
}

func sourceOf(values ...string) Source {
	var needles []*Needle
	for _, value := range values {
		needles = append(needles, Needles(value)...)
	}
	return func() []*Needle { return needles }
}

// inPieces masks a text that arrives in pieces of the given size.
func inPieces(source Source, text string, size int) string {
	var out bytes.Buffer
	m := masker{source: source}
	for ; len(text) > size; text = text[size:] {
		m.write(&out, []byte(text[:size]), false)
	}
	m.write(&out, []byte(text), true)
	return out.String()
}

func TestEscapesOfOtherLanguagesAreMasked(t *testing.T) {
	for name, text := range map[string]string{
		"Python's JSON": `a/b \"\u00e9\ud83d\ude00'+`,
		"PHP's JSON":    `a\/b \"\u00e9\ud83d\ude00'+`,
		".NET's JSON":   `a/b \u0022\u00E9\uD83D\uDE00\u0027\u002B`,
		"Python's HTML": `a/b &quot;é😀&#x27;+`,
		"PHP's HTML":    `a/b &quot;é😀&#039;+`,
		"Python's URL":  `a/b%20%22%C3%A9%F0%9F%98%80%27%2B`,
		".NET's URL":    `a%2fb+%22%c3%a9%f0%9f%98%80%27%2b`,
	} {
		assert.Equal(t, "<"+strings.Repeat("*", len(text))+">", sourceOf(`a/b "é😀'+`).Text("<"+text+">"), name)
	}
}

func TestEveryEncodingIsMaskedInAnyPieces(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		value := rapid.OneOf(rapid.StringN(1, 30, -1), rapid.StringMatching(`[%&\\25amp;]{1,12}`)).Draw(t, "value")
		inJSON, _ := json.Marshal(value)
		for _, text := range []string{value, url.QueryEscape(value), url.PathEscape(value), html.EscapeString(value), string(inJSON[1 : len(inJSON)-1])} {
			got := inPieces(sourceOf(value), "(("+text+"))", rapid.IntRange(1, 9).Draw(t, "size"))
			require.Equal(t, strings.Repeat("*", len(text)), got[2:len(got)-2])
		}
	})
}

func TestBasicCredentialsAreMaskedForAnyUser(t *testing.T) {
	for _, user := range []string{"", "a", "ab", "x-access-token"} {
		text := base64.StdEncoding.EncodeToString([]byte(user + ":" + secret))
		for _, text := range []string{text, url.QueryEscape(text)} {
			assert.GreaterOrEqual(t, strings.Count(sourceOf(secret).Text(text), "*"), len(secret)*8/6-1, text)
		}
	}
}

func TestExactlyTheOccurrencesAreMasked(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		values := rapid.SliceOfN(rapid.StringMatching(`[ab/]{1,5}`), 1, 3).Draw(t, "values")
		text := rapid.StringMatching(`[ab/]{0,60}`).Draw(t, "text")
		want := []byte(text)
		for at := range text {
			for _, value := range values {
				if strings.HasPrefix(text[at:], value) {
					copy(want[at:], strings.Repeat("*", len(value)))
				}
			}
		}
		require.Equal(t, string(want), inPieces(sourceOf(values...), text, rapid.IntRange(1, 9).Draw(t, "size")))
	})
}

func TestCompleteRecordsAreNotHeldBack(t *testing.T) {
	for _, record := range []string{"data: tok\n\n", "\"tok\"\r\n", `{"a":"tok"}`, "<a>tok</a>", "0009\x02tok\r", "0005\x01", "a word "} {
		var out bytes.Buffer
		(&masker{source: sourceOf("token-0123456789")}).write(&out, []byte(record), false)
		assert.Equal(t, record, out.String())
	}
}

func TestLongValuesAndValuesWithDelimitersAreMaskedInPieces(t *testing.T) {
	for _, value := range []string{"two\nlines", "two words}", strings.Repeat("long/", minTail)} {
		for _, text := range []string{value, url.QueryEscape(value)} {
			assert.Equal(t, strings.Repeat("*", len(text)), inPieces(sourceOf(value), text, 3))
		}
	}
}

// Each stream breaks after the guess, so the output is what was not held back.
func TestHeldBackBytesDoNotRevealACorrectGuess(t *testing.T) {
	const value, other = "TOKENVALUE-aaa111", "unrelated-and-somewhat-longer"
	for name, pass := range map[string]func(Source, string) io.Reader{
		"body": func(s Source, text string) io.Reader {
			return s.stream(io.MultiReader(strings.NewReader(text), iotest.ErrReader(assert.AnError)))
		},
		"gRPC": func(s Source, text string) io.Reader {
			return s.messages(strings.NewReader(message(0, text+"more")[:5+len(text)]), nil)
		},
		"WebSocket": func(s Source, text string) io.Reader {
			return s.frames(bytes.NewReader(ws.MustCompileFrame(ws.NewFrame(ws.OpText, false, []byte(text)))))
		},
	} {
		for _, lead := range []string{"", "a line\n", strings.Repeat("x", 1000)} {
			for size := range len(value) {
				right, _ := io.ReadAll(pass(sourceOf(value), lead+value[:size]))
				wrong, _ := io.ReadAll(pass(sourceOf(other), lead+value[:size]))
				require.Equal(t, wrong, right, "%s, %d bytes", name, size)
			}
		}
	}
}

func TestABrokenStreamDropsWhatIsHeld(t *testing.T) {
	broken := errors.New("broken")
	got, err := io.ReadAll(sourceOf(secret).stream(io.MultiReader(strings.NewReader("=\n"+secret[:len(secret)-1]), iotest.ErrReader(broken))))
	require.ErrorIs(t, err, broken)
	assert.Equal(t, "=\n", string(got))
}

func FuzzPiecesChangeNothing(f *testing.F) {
	f.Add(secret, "a"+url.QueryEscape(secret), uint8(3))
	f.Add("%%", "%25%2525%", uint8(0))
	f.Fuzz(func(t *testing.T, value, text string, size uint8) {
		if value == "" || len(value) > 64 || strings.Contains(value, "*") {
			return
		}
		source := sourceOf(value)
		text += value + text
		got := inPieces(source, text, int(size)+1)
		require.Equal(t, source.Text(text), got)
		require.Len(t, got, len(text))
		require.NotContains(t, got, value)
	})
}

func BenchmarkDownload(b *testing.B) {
	data := make([]byte, 8<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	source := sourceOf("ghp_0123456789abcdefghijklmnopqrstuvwxyz")
	b.SetBytes(int64(len(data)))
	for b.Loop() {
		_, _ = io.Copy(io.Discard, source.stream(bytes.NewReader(data)))
	}
}
