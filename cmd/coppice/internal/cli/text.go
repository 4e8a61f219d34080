package cli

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
)

// escape spells out every character that could steer a terminal, other than
// those in keep.
func escape(text, keep string) string {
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

// commandWidth is how much of a command a line shows. --json has all of it.
const commandWidth = 120

func abridge(command string) string {
	if cut := fmt.Sprintf("%.*s", commandWidth, command); cut != command {
		return cut + "..."
	}
	return command
}

func printLine(text string) error {
	_, err := fmt.Println(escape(text, ""))
	return err
}

// printTable aligns rows. An empty cell shows as a dash, to keep awk's count.
func printTable(rows [][]string) error {
	out := bufio.NewWriter(os.Stdout)
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		for i, cell := range row {
			row[i] = cmp.Or(escape(cell, ""), "-")
		}
		fmt.Fprintln(table, strings.Join(row, "\t"))
	}
	return cmp.Or(table.Flush(), out.Flush())
}

// word is enum.Name, but shows an unspecified value as nothing.
func word(value protoreflect.Enum) string {
	return enumWord(value.Descriptor(), value.Number())
}

func enumWord(kind protoreflect.EnumDescriptor, number protoreflect.EnumNumber) string {
	if number == 0 {
		return ""
	}
	return enum.NameOf(kind, number)
}

func formatSize(bytes uint64) string {
	return units.BytesSize(float64(bytes))
}

func formatTime(t *timestamppb.Timestamp) string {
	if t == nil {
		return ""
	}
	return t.AsTime().Local().Format(time.RFC3339)
}

// formatSpan writes a span as the flags take it, to the second from a minute up.
func formatSpan(span time.Duration) string {
	if span < time.Minute {
		return span.Round(time.Millisecond).String()
	}
	var text string
	span = span.Round(time.Second)
	for _, unit := range []string{"d", "h", "m", "s"} {
		if count := span / spanUnits[unit]; count > 0 {
			text += fmt.Sprintf("%d%s", count, unit)
		}
		span %= spanUnits[unit]
	}
	return text
}

func formatPairs(pairs map[string]string) string {
	var all []string
	for _, key := range slices.Sorted(maps.Keys(pairs)) {
		all = append(all, key+"="+pairs[key])
	}
	return strings.Join(all, ",")
}
