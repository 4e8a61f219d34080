package cliflag

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
)

func TestParseTime(t *testing.T) {
	now := time.Date(2030, 1, 31, 12, 0, 0, 0, time.FixedZone("", 2*60*60))
	for text, want := range map[string]struct {
		first string
		lasts time.Duration
	}{
		"10m ago":                   {"2030-01-31T09:50:00Z", 1},
		"10m":                       {"2030-01-31T09:50:00Z", 1},
		" 1 hour  30 minutes ago ":  {"2030-01-31T08:30:00Z", 1},
		"1.5d ago":                  {"2030-01-29T22:00:00Z", 1},
		"in 1w":                     {"2030-02-07T10:00:00Z", 1},
		"11:05":                     {"2030-01-31T09:05:00Z", time.Second},
		"9:05:07":                   {"2030-01-31T07:05:07Z", time.Second},
		"2030-01-30":                {"2030-01-29T22:00:00Z", time.Second},
		"2030-01-30 14:05":          {"2030-01-30T12:05:00Z", time.Second},
		"2030-01-30t14:05:07z":      {"2030-01-30T14:05:07Z", time.Second},
		"2030-01-30T14:05:07-05:00": {"2030-01-30T19:05:07Z", time.Second},
		"2030-01-30T14:05:07.123Z":  {"2030-01-30T14:05:07.123Z", time.Millisecond},
	} {
		when, ok := ParseTime(text, now, true)
		assert.True(t, ok, text)
		assert.Equal(t, want.first, when.First.UTC().Format(time.RFC3339Nano), text)
		assert.Equal(t, want.lasts, when.Last.Sub(when.First)+1, text)
	}

	ahead, _ := ParseTime("2h", now, false)
	assert.Equal(t, now.Add(2*time.Hour), ahead.First)

	for _, text := range []string{
		"", "ago", "10", "10 ago", "-10m", "0s ago", "in 10m ago", "10 fortnights ago", "10m later", "1e3s",
		"99999999999w ago", "25:00", "2030-02-30", "31/01/2030", "yesterday",
	} {
		_, ok := ParseTime(text, now, true)
		assert.False(t, ok, text)
	}
}

func TestAPrintedDurationParses(t *testing.T) {
	for text, span := range map[string]time.Duration{
		"27ms": 27 * time.Millisecond, "1.5s": 1500 * time.Millisecond, "1m": time.Minute, "1h5s": time.Hour + 5*time.Second, "9d": 9 * Day,
	} {
		assert.Equal(t, text, output.Duration(span))
		parsed, _ := ParseDuration(text)
		assert.Equal(t, span, parsed)
	}
}

func FuzzTime(f *testing.F) {
	for _, text := range []string{"10m ago", "in 1 hour 30 minutes", "1.5d", "9:05:07,25", "2030-01-30", "2030-01-30t14:05:07.123-05:00", "99999999999w"} {
		f.Add(text)
	}
	now := time.Date(2030, 1, 31, 12, 0, 0, 0, time.FixedZone("", 2*60*60))
	f.Fuzz(func(t *testing.T, text string) {
		if span, ok := ParseDuration(text); ok {
			past, _ := ParseTime(text+" ago", now, false)
			future, _ := ParseTime("in "+text, now, true)
			require.Positive(t, span)
			require.Equal(t, []time.Duration{-span, span}, []time.Duration{past.First.Sub(now), future.First.Sub(now)})
			shown, _ := ParseDuration(output.Duration(span))
			require.InDelta(t, span, shown, float64(time.Second))
		}
		if when, ok := ParseTime(text, now, true); ok {
			require.WithinRange(t, when.Last, when.First, when.First.Add(time.Second-1))
			again, _ := ParseTime(when.First.Format(time.RFC3339Nano), now, true)
			require.True(t, when.First.Equal(again.First), "%s is not %s", when.First, again.First)
		}
	})
}
