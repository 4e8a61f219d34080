// Package cliflag has the flag types, each a pflag.Value, and the sets of flags that several
// commands share.
package cliflag

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/docker/go-units"
	"github.com/spf13/pflag"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Pairs collects repeated K=V flags. Unlike pflag's own map, it gives commas and quotes no
// special meaning.
type Pairs map[string]string

// Type implements pflag.Value.
func (p Pairs) Type() string { return "K=V" }

// String implements pflag.Value.
func (p Pairs) String() string { return output.Pairs(p) }

// Set implements pflag.Value.
func (p Pairs) Set(text string) error {
	key, value, ok := strings.Cut(text, "=")
	if !ok || key == "" {
		return errors.New("write it as NAME=value")
	}
	p[key] = value
	return nil
}

// Size is a number of bytes. Units are powers of 1024, however they are spelt.
type Size uint64

// Type implements pflag.Value.
func (s *Size) Type() string { return "size" }

// String implements pflag.Value.
func (s *Size) String() string { return fmt.Sprint(uint64(*s)) }

// Set implements pflag.Value.
func (s *Size) Set(text string) error {
	bytes, err := units.RAMInBytes(text)
	if err != nil || bytes <= 0 {
		return errors.New("write a size such as 512MiB or 2G")
	}
	*s = Size(bytes)
	return nil
}

// States collects session states, by the names that `ls` shows.
type States []coppicev1.SessionState

// Type implements pflag.Value.
func (s *States) Type() string { return "state" }

// String implements pflag.Value.
func (s *States) String() string { return "" }

// Set implements pflag.Value.
func (s *States) Set(text string) error {
	for name := range strings.SplitSeq(text, ",") {
		state := coppicev1.SessionState_value["SESSION_STATE_"+strings.ToUpper(name)]
		if state == 0 {
			var known []string
			for state := 1; state < len(coppicev1.SessionState_name); state++ {
				known = append(known, output.Word(coppicev1.SessionState(state)))
			}
			return fmt.Errorf("the states are %s", strings.Join(known, ", "))
		}
		*s = append(*s, coppicev1.SessionState(state))
	}
	return nil
}

// Ports collects port numbers.
type Ports []uint32

// Type implements pflag.Value.
func (p *Ports) Type() string { return "port" }

// String implements pflag.Value.
func (p *Ports) String() string { return strings.Trim(fmt.Sprint(*p), "[]") }

// Set implements pflag.Value.
func (p *Ports) Set(text string) error {
	port, err := strconv.ParseUint(text, 10, 16)
	if *p = append(*p, uint32(port)); err != nil || port == 0 {
		return errors.New("a port is from 1 to 65535")
	}
	return nil
}

// Limit is a Size that may also be 0, for no limit.
type Limit uint64

// Type implements pflag.Value.
func (*Limit) Type() string { return "size" }

// String implements pflag.Value.
func (l *Limit) String() string { return (*Size)(l).String() }

// Set implements pflag.Value.
func (l *Limit) Set(text string) error {
	if *l = 0; text == "0" {
		return nil
	}
	return (*Size)(l).Set(text)
}

// Enum returns a flag that sets an enum by the short name of its value.
func Enum[E protoEnum](value *E) pflag.Value { return enumValue[E]{value} }

type protoEnum interface {
	~int32
	protoreflect.Enum
}

type enumValue[E protoEnum] struct{ value *E }

func (e enumValue[E]) Type() string   { return "word" }
func (e enumValue[E]) String() string { return output.Word(*e.value) }

func (e enumValue[E]) Set(text string) error {
	var known []string
	values := (*e.value).Descriptor().Values()
	for i := 1; i < values.Len(); i++ {
		value := E(values.Get(i).Number())
		if output.Word(value) == strings.ToLower(text) {
			*e.value = value
			return nil
		}
		known = append(known, output.Word(value))
	}
	return fmt.Errorf("write one of %s", strings.Join(known, ", "))
}

// AddSize adds --cpus, --memory and --disk.
func AddSize(flags *pflag.FlagSet, size *coppicev1.Size) {
	flags.Uint32Var(&size.Cpus, "cpus", 0, "processors")
	flags.Var((*Size)(&size.MemoryBytes), "memory", "memory, such as 512MiB")
	flags.Var((*Size)(&size.DiskBytes), "disk", "disk space, such as 10GiB")
}
