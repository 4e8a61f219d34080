package output

import (
	"bufio"
	"cmp"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"github.com/docker/go-units"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/enum"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Escape replaces each character that could control a terminal with its Go escape sequence,
// except those in keep.
func Escape(text, keep string) string {
	var safe strings.Builder
	for _, r := range text {
		if unicode.IsGraphic(r) || strings.ContainsRune(keep, r) {
			safe.WriteRune(r)
		} else {
			safe.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return safe.String()
}

// commandWidth is how many characters of a command line are shown, except with --json.
const commandWidth = 120

// Truncate shortens a long command line for a table.
func Truncate(line string) string {
	if cut := fmt.Sprintf("%.*s", commandWidth, line); cut != line {
		return cut + "..."
	}
	return line
}

// PrintLine prints an escaped line on standard output.
func PrintLine(text string) error {
	_, err := fmt.Println(Escape(text, ""))
	return err
}

// PrintTable prints escaped rows in aligned columns. An empty cell is shown as a dash, so that
// awk counts the same fields in every row.
func PrintTable(rows [][]string) error {
	out := bufio.NewWriter(os.Stdout)
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		for i, cell := range row {
			row[i] = cmp.Or(Escape(cell, ""), "-")
		}
		fmt.Fprintln(table, strings.Join(row, "\t"))
	}
	return cmp.Or(table.Flush(), out.Flush())
}

// Word returns the short name of an enum value, or "" for the unspecified value.
func Word(value protoreflect.Enum) string {
	return enumWord(value.Descriptor(), value.Number())
}

func enumWord(kind protoreflect.EnumDescriptor, number protoreflect.EnumNumber) string {
	if number == 0 {
		return ""
	}
	return enum.NameOf(kind, number)
}

// Size formats a number of bytes, such as 512MiB.
func Size(bytes uint64) string {
	return units.BytesSize(float64(bytes))
}

// Time formats a time in the local zone, or returns "" for nil.
func Time(t *timestamppb.Timestamp) string {
	if t == nil {
		return ""
	}
	return t.AsTime().Local().Format(time.RFC3339)
}

// Duration formats a duration in a form that the flags accept. From a minute up, it rounds to
// seconds.
func Duration(span time.Duration) string {
	if span < time.Minute {
		return span.Round(time.Millisecond).String()
	}
	var text string
	span = span.Round(time.Second)
	for i, unit := range []time.Duration{24 * time.Hour, time.Hour, time.Minute, time.Second} {
		if count := span / unit; count > 0 {
			text += fmt.Sprintf("%d%c", count, "dhms"[i])
		}
		span %= unit
	}
	return text
}

// Pairs formats a map as K=V,K=V, sorted by key.
func Pairs(pairs map[string]string) string {
	var all []string
	for _, key := range slices.Sorted(maps.Keys(pairs)) {
		all = append(all, key+"="+pairs[key])
	}
	return strings.Join(all, ",")
}

// Deadline formats a future time and how long it is until then, or returns "never" for nil.
func Deadline(deadline *timestamppb.Timestamp) string {
	if deadline == nil {
		return "never"
	}
	return fmt.Sprintf("%s (in %s)", Time(deadline), Duration(max(0, time.Until(deadline.AsTime())).Round(time.Second)))
}

// Scope formats a secret's scope in the form that --scope accepts.
func Scope(scope *coppicev1.Scope) string {
	switch {
	case scope.GetProject() != "":
		return "project:" + scope.GetProject()
	case scope.GetUser() != "":
		return "user:" + scope.GetUser()
	case scope.GetSession() != "":
		return "session:" + scope.GetSession()
	default:
		return "organisation"
	}
}
