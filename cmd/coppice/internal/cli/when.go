package cli

import (
	"errors"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"
)

const day = 24 * time.Hour

var spanUnits = map[string]time.Duration{
	"ms": time.Millisecond,
	"s":  time.Second, "sec": time.Second, "secs": time.Second, "second": time.Second, "seconds": time.Second,
	"m": time.Minute, "min": time.Minute, "mins": time.Minute, "minute": time.Minute, "minutes": time.Minute,
	"h": time.Hour, "hour": time.Hour, "hours": time.Hour,
	"d": day, "day": day, "days": day,
	"w": 7 * day, "week": 7 * day, "weeks": 7 * day,
}

var (
	spanTerm = regexp.MustCompile(`^(\d+(?:\.\d+)?) *([a-z]+) *`)
	fraction = regexp.MustCompile(`[.,](\d{1,9})`)
)

// parseSpan reads a positive duration, such as 1h30m or "2 days".
func parseSpan(text string) (time.Duration, bool) {
	var total float64
	for text != "" {
		term := spanTerm.FindStringSubmatch(text)
		if term == nil || spanUnits[term[2]] == 0 {
			return 0, false
		}
		count, _ := strconv.ParseFloat(term[1], 64) // too large is infinite, and refused below
		total += count * float64(spanUnits[term[2]])
		text = text[len(term[0]):]
	}
	return time.Duration(math.Round(total)), total >= 1 && total < math.MaxInt64
}

// period is the instants that a written time stands for. Times are shown to the second,
// so one lasts that long, unless it has more digits.
type period struct{ first, last time.Time }

// parseWhen reads a time, in now's zone unless it names another. A span with
// neither "in" nor "ago" counts forwards from now, or with ago backwards.
func parseWhen(text string, now time.Time, ago bool) (period, bool) {
	text = strings.Join(strings.Fields(text), " ")
	spanText := text
	if rest, ok := strings.CutSuffix(text, " ago"); ok {
		spanText, ago = rest, true
	} else if rest, ok := strings.CutPrefix(text, "in "); ok {
		spanText, ago = rest, false
	}
	if span, ok := parseSpan(spanText); ok {
		if ago {
			span = -span
		}
		return period{now.Add(span), now.Add(span)}, true
	}
	return parseTimestamp(text, now)
}

func parseTimestamp(text string, now time.Time) (period, bool) {
	if first, err := time.ParseInLocation(time.DateOnly, text, now.Location()); err == nil {
		return period{first, first.Add(time.Second - 1)}, true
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
			return period{first, first.Add(second - 1)}, true
		}
	}
	return period{}, false
}

// timeFlag is a moment, or a span from now: forwards, or with ago backwards.
type timeFlag struct {
	time *timestamppb.Timestamp
	ago  bool
}

func (t *timeFlag) Type() string   { return "time" }
func (t *timeFlag) String() string { return formatTime(t.time) }

func (t *timeFlag) Set(text string) error {
	when, ok := parseWhen(text, time.Now(), t.ago)
	if !ok {
		return errors.New("write a span such as 90m or 30d, a date such as 2030-01-31, or a time such as 2030-01-31T12:00:00Z")
	}
	t.time = timestamppb.New(when.first)
	return nil
}
