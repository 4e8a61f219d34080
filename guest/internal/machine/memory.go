package machine

import (
	"fmt"
	"os"
	"strings"
)

// Memory is the text of /proc/meminfo.
type Memory string

// ReadMemory returns the kernel's account of its memory. After an error, all amounts are zero.
func ReadMemory() (Memory, error) {
	text, err := os.ReadFile("/proc/meminfo")
	return "\n" + Memory(text), err
}

// Bytes returns the amount that has a name, such as MemFree.
func (m Memory) Bytes(name string) uint64 {
	_, line, _ := strings.Cut(string(m), "\n"+name+":")
	var kibibytes uint64
	_, _ = fmt.Sscan(line, &kibibytes)
	return kibibytes << 10
}
