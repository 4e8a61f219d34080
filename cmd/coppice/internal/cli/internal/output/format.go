// Package output prints results, warnings and progress. Any text may come from a guest, so all
// of it is escaped before it reaches a terminal.
package output

import (
	"iter"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/client"
)

// Format is how the user wants a result printed.
type Format struct {
	// JSON is set by --json, and IDs by --quiet.
	JSON, IDs bool
}

// Record is a message of the API that has an id.
type Record interface {
	proto.Message
	GetId() string
}

// AddFlags adds --json to cmd, and returns cmd.
func (o *Format) AddFlags(cmd *cobra.Command) *cobra.Command {
	cmd.Flags().BoolVar(&o.JSON, "json", false, "print the result as JSON")
	return cmd
}

// AddListFlags adds --json and --quiet to cmd, and returns cmd.
func (o *Format) AddListFlags(cmd *cobra.Command) *cobra.Command {
	o.AddFlags(cmd).Flags().BoolVarP(&o.IDs, "quiet", "q", false, "print only ids")
	cmd.MarkFlagsMutuallyExclusive("json", "quiet")
	return cmd
}

// ShowChange prints the result of a command that is silent without --json.
func (o *Format) ShowChange(message proto.Message) error {
	if !o.JSON {
		return nil
	}
	return PrintJSON(JSONValue(message.ProtoReflect()))
}

// ShowLine prints line, or with --json the whole result.
func (o *Format) ShowLine(result proto.Message, line string) error {
	if o.JSON {
		return o.ShowChange(result)
	}
	return PrintLine(line)
}

// ShowTable prints rows, or with --json the whole result.
func (o *Format) ShowTable(result proto.Message, rows [][]string) error {
	if o.JSON {
		return o.ShowChange(result)
	}
	return PrintTable(rows)
}

// ShowID prints the id of what a command created, or with --json all of it.
func (o *Format) ShowID(made Record) error { return o.ShowLine(made, made.GetId()) }

// ShowAll reads every page of a list, and prints it in the chosen format.
func ShowAll[R Record](o Format, pages iter.Seq2[R, error], header []string, row func(R) []string) error {
	waiting := StartProgress("listing")
	records, err := client.Collect(pages)
	waiting.Stop()
	if err != nil {
		return err
	}
	if o.JSON || o.IDs {
		return ShowIDs(o, records)
	}
	rows := [][]string{header}
	for _, r := range records {
		rows = append(rows, row(r))
	}
	return PrintTable(rows)
}

// byName makes a Record of a message whose name serves as its id.
type byName[Message Named] struct {
	proto.Message
	thing Message
}

// Named is a message of the API that has a name.
type Named interface {
	proto.Message
	GetName() string
}

func (n byName[Message]) GetId() string { return n.thing.GetName() } //nolint:revive // as the generated records spell it

// ShowNamed is ShowAll for messages that have names and no ids.
func ShowNamed[Message Named](o Format, pages iter.Seq2[Message, error], header []string, row func(Message) []string) error {
	return ShowAll(o, func(yield func(byName[Message], error) bool) {
		pages(func(thing Message, err error) bool { return yield(byName[Message]{thing, thing}, err) })
	}, header, func(n byName[Message]) []string { return row(n.thing) })
}

// ShowIDs prints one id on each line, or with --json an array of the whole records.
func ShowIDs[R Record](o Format, records []R) error {
	if o.JSON {
		list := make([]any, len(records))
		for i, r := range records {
			list[i] = JSONValue(r.ProtoReflect())
		}
		return PrintJSON(list)
	}
	for _, r := range records {
		if err := PrintLine(r.GetId()); err != nil {
			return err
		}
	}
	return nil
}
