package cli

import (
	"iter"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/client"
)

const jsonIndent = "  "

// output is how the user wants a result shown.
type output struct {
	json bool
	ids  bool
}

// record is anything of the API that has an id.
type record interface {
	proto.Message
	GetId() string
}

func (o *output) addFlags(command *cobra.Command) *cobra.Command {
	command.Flags().BoolVar(&o.json, "json", false, "print the result as JSON")
	return command
}

func (o *output) addListFlags(command *cobra.Command) *cobra.Command {
	o.addFlags(command).Flags().BoolVarP(&o.ids, "quiet", "q", false, "print only ids")
	command.MarkFlagsMutuallyExclusive("json", "quiet")
	return command
}

// showChange shows the result of a command that is silent without --json.
func (o *output) showChange(message proto.Message) error {
	if !o.json {
		return nil
	}
	return printJSON(plain(message.ProtoReflect()), jsonIndent)
}

// showLine shows a result in a line, or with --json all of it.
func (o *output) showLine(result proto.Message, line string) error {
	if o.json {
		return o.showChange(result)
	}
	return printLine(line)
}

// showTable is showLine for rows.
func (o *output) showTable(result proto.Message, rows [][]string) error {
	if o.json {
		return o.showChange(result)
	}
	return printTable(rows)
}

// showNew shows the id of what a command made.
func (o *output) showNew(made record) error { return o.showLine(made, made.GetId()) }

// showAll shows every page of a list.
func showAll[R record](o output, pages iter.Seq2[R, error], header []string, row func(R) []string) error {
	waiting := startProgress("listing")
	records, err := client.Collect(pages)
	waiting.stop()
	if err != nil {
		return err
	}
	if o.json || o.ids {
		return showIDs(o, records)
	}
	rows := [][]string{header}
	for _, r := range records {
		rows = append(rows, row(r))
	}
	return printTable(rows)
}

// byName is a thing whose name is its id.
type byName[Thing hasName] struct {
	proto.Message
	thing Thing
}

type hasName interface {
	proto.Message
	GetName() string
}

func (n byName[Thing]) GetId() string { return n.thing.GetName() } //nolint:revive // as the generated records spell it

// showNamed is showAll for things that have names and no ids.
func showNamed[Thing hasName](o output, pages iter.Seq2[Thing, error], header []string, row func(Thing) []string) error {
	return showAll(o, func(yield func(byName[Thing], error) bool) {
		pages(func(thing Thing, err error) bool { return yield(byName[Thing]{thing, thing}, err) })
	}, header, func(n byName[Thing]) []string { return row(n.thing) })
}

// showIDs shows an id a line, or with --json an array of whole records.
func showIDs[R record](o output, records []R) error {
	if o.json {
		list := make([]any, len(records))
		for i, r := range records {
			list[i] = plain(r.ProtoReflect())
		}
		return printJSON(list, jsonIndent)
	}
	for _, r := range records {
		if err := printLine(r.GetId()); err != nil {
			return err
		}
	}
	return nil
}
