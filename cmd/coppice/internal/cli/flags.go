package cli

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/docker/go-units"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// pairsFlag gathers K=V. Unlike pflag's own map, it leaves commas and quotes be.
type pairsFlag map[string]string

func (p pairsFlag) Type() string   { return "K=V" }
func (p pairsFlag) String() string { return formatPairs(p) }

func (p pairsFlag) Set(text string) error {
	key, value, ok := strings.Cut(text, "=")
	if !ok || key == "" {
		return errors.New("write it as NAME=value")
	}
	p[key] = value
	return nil
}

// sizeFlag is a number of bytes. Units are powers of 1024 however they are spelt.
type sizeFlag uint64

func (s *sizeFlag) Type() string   { return "size" }
func (s *sizeFlag) String() string { return fmt.Sprint(uint64(*s)) }

func (s *sizeFlag) Set(text string) error {
	bytes, err := units.RAMInBytes(text)
	if err != nil || bytes <= 0 {
		return errors.New("write a size such as 512MiB or 2G")
	}
	*s = sizeFlag(bytes)
	return nil
}

// statesFlag gathers session states, by the names that `ls` shows.
type statesFlag []coppicev1.SessionState

func (s *statesFlag) Type() string   { return "state" }
func (s *statesFlag) String() string { return "" }

func (s *statesFlag) Set(text string) error {
	for name := range strings.SplitSeq(text, ",") {
		state := coppicev1.SessionState_value["SESSION_STATE_"+strings.ToUpper(name)]
		if state == 0 {
			var known []string
			for state := 1; state < len(coppicev1.SessionState_name); state++ {
				known = append(known, word(coppicev1.SessionState(state)))
			}
			return fmt.Errorf("the states are %s", strings.Join(known, ", "))
		}
		*s = append(*s, coppicev1.SessionState(state))
	}
	return nil
}

// portsFlag gathers port numbers.
type portsFlag []uint32

func (p *portsFlag) Type() string   { return "port" }
func (p *portsFlag) String() string { return strings.Trim(fmt.Sprint(*p), "[]") }

func (p *portsFlag) Set(text string) error {
	port, err := strconv.ParseUint(text, 10, 16)
	if *p = append(*p, uint32(port)); err != nil || port == 0 {
		return errors.New("a port is from 1 to 65535")
	}
	return nil
}
