package cliflag

import (
	"errors"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
)

// Day is the length of the unit "d".
const Day = 24 * time.Hour

var durationUnits = map[string]time.Duration{
	"ms": time.Millisecond,
	"s":  time.Second, "sec": time.Second, "secs": time.Second, "second": time.Second, "seconds": time.Second,
	"m": time.Minute, "min": time.Minute, "mins": time.Minute, "minute": time.Minute, "minutes": time.Minute,
	"h": time.Hour, "hour": time.Hour, "hours": time.Hour,
	"d": Day, "day": Day, "days": Day,
	"w": 7 * Day, "week": 7 * Day, "weeks": 7 * Day,
}

var (
	durationPart = regexp.MustCompile(`^(\d+(?:\.\d+)?) *([a-z]+) *`)
	fraction     = regexp.MustCompile(`[.,](\d{1,9})`)
)

// ParseDuration parses a positive duration, such as 1h30m or "2 days".
func ParseDuration(text string) (time.Duration, bool) {
	var total float64
	for text != "" {
		part := durationPart.FindStringSubmatch(text)
		if part == nil || durationUnits[part[2]] == 0 {
			return 0, false
		}
		count, _ := strconv.ParseFloat(part[1], 64) // An overflow gives infinity, which is refused below.
		total += count * float64(durationUnits[part[2]])
		text = text[len(part[0]):]
	}
	return time.Duration(math.Round(total)), total >= 1 && total < math.MaxInt64
}

// Period is the range of instants that a written time stands for. Times are shown to the second,
// so the range is one second long, or shorter if the time has a fraction.
type Period struct{ First, Last time.Time }

// ParseTime parses a time or a relative time. A time without a zone is in now's zone. A duration
// with neither "in" nor "ago" counts forward from now, or backward if ago is set.
func ParseTime(text string, now time.Time, ago bool) (Period, bool) {
	text = strings.Join(strings.Fields(text), " ")
	durationText := text
	if rest, ok := strings.CutSuffix(text, " ago"); ok {
		durationText, ago = rest, true
	} else if rest, ok := strings.CutPrefix(text, "in "); ok {
		durationText, ago = rest, false
	}
	if span, ok := ParseDuration(durationText); ok {
		if ago {
			span = -span
		}
		return Period{now.Add(span), now.Add(span)}, true
	}
	return parseTimestamp(text, now)
}

func parseTimestamp(text string, now time.Time) (Period, bool) {
	if first, err := time.ParseInLocation(time.DateOnly, text, now.Location()); err == nil {
		return Period{first, first.Add(time.Second - 1)}, true
	}
	second := time.Second
	if digits := fraction.FindStringSubmatch(text); digits != nil {
		second /= time.Duration(math.Pow10(len(digits[1])))
	}
	text = strings.ToUpper(strings.Replace(text, " ", "T", 1))
	if !strings.Contains(text, "T") {
		text = now.Format(time.DateOnly) + "T" + text
	}
	for _, layout := range []string{"2006-01-02T15:04:05Z07:00", "2006-01-02T15:04Z07:00", "2006-01-02T15:04:05", "2006-01-02T15:04"} {
		if first, err := time.ParseInLocation(layout, text, now.Location()); err == nil {
			return Period{first, first.Add(second - 1)}, true
		}
	}
	return Period{}, false
}

// Time is a time, or a duration from now.
type Time struct {
	// Value is nil until the flag is set.
	Value *timestamppb.Timestamp
	// Ago makes a bare duration count back from now, instead of forward.
	Ago bool
}

// Type implements pflag.Value.
func (t *Time) Type() string { return "time" }

// String implements pflag.Value.
func (t *Time) String() string { return output.Time(t.Value) }

// Set implements pflag.Value.
func (t *Time) Set(text string) error {
	when, ok := ParseTime(text, time.Now(), t.Ago)
	if !ok {
		return errors.New("write a span such as 90m or 30d, a date such as 2030-01-31, or a time such as 2030-01-31T12:00:00Z")
	}
	t.Value = timestamppb.New(when.First)
	return nil
}

// AddTTL adds --ttl.
func AddTTL(flags *pflag.FlagSet, ttl **durationpb.Duration, usage string) {
	flags.Func("ttl", "the `span` that it is good for, "+usage, func(text string) error {
		span, ok := ParseDuration(text)
		if *ttl = durationpb.New(span); !ok {
			return errors.New("write a span such as 30m or 7d")
		}
		return nil
	})
}
