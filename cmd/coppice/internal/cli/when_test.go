package cli

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestParseWhen(t *testing.T) {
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
		when, ok := parseWhen(text, now, true)
		assert.True(t, ok, text)
		assert.Equal(t, want.first, when.first.UTC().Format(time.RFC3339Nano), text)
		assert.Equal(t, want.lasts, when.last.Sub(when.first)+1, text)
	}

	ahead, _ := parseWhen("2h", now, false)
	assert.Equal(t, now.Add(2*time.Hour), ahead.first)

	for _, text := range []string{
		"", "ago", "10", "10 ago", "-10m", "0s ago", "in 10m ago", "10 fortnights ago", "10m later", "1e3s",
		"99999999999w ago", "25:00", "2030-02-30", "31/01/2030", "yesterday",
	} {
		_, ok := parseWhen(text, now, true)
		assert.False(t, ok, text)
	}
}

func TestASpanThatIsShownCanBeTyped(t *testing.T) {
	for text, span := range map[string]time.Duration{
		"27ms": 27 * time.Millisecond, "1.5s": 1500 * time.Millisecond, "1m": time.Minute, "1h5s": time.Hour + 5*time.Second, "9d": 9 * day,
	} {
		assert.Equal(t, text, formatSpan(span))
		parsed, _ := parseSpan(text)
		assert.Equal(t, span, parsed)
	}
}
