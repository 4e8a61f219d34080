package process

import (
	"slices"
	"strconv"
	"strings"
)

// linuxSignals names Linux's signals, from number 1 on. A session is always Linux, and this
// machine may number them differently. Only HUP, INT, KILL, PIPE and TERM are safe to take from
// package syscall, because they are the same everywhere.
var linuxSignals = strings.Fields(`HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT
	CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS`)

// parseSignal returns the Linux number for a signal's name or number, or 0 if there is none.
func parseSignal(text string) uint32 {
	if number, err := strconv.ParseUint(text, 10, 32); err == nil {
		return uint32(number)
	}
	return uint32(slices.Index(linuxSignals, strings.TrimPrefix(strings.ToUpper(text), "SIG")) + 1)
}
