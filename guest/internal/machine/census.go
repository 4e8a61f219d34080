package machine

import (
	"bufio"
	"encoding/binary"
	"encoding/hex"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/coppice/coppice/internal/guestnet"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
)

// Alone reports whether the daemon is the only process. In doubt, it is not.
func Alone() bool {
	entries, err := os.ReadDir("/proc")
	found := false
	for _, entry := range entries {
		if pid, _ := strconv.Atoi(entry.Name()); pid == 1 {
			found = true
		} else if pid > 1 && !isKernelThread(entry.Name()) {
			return false
		}
	}
	return found && err == nil
}

func isKernelThread(pid string) bool {
	const flagsField, kernelThread = 6, 0x0020_0000 // After the name; Linux's PF_KTHREAD.
	stat, _ := os.ReadFile("/proc/" + pid + "/stat")
	text := string(stat)
	fields := strings.Fields(text[strings.LastIndexByte(text, ')')+1:])
	if len(fields) <= flagsField {
		return false
	}
	flags, _ := strconv.ParseUint(fields[flagsField], 10, 64)
	return flags&kernelThread != 0
}

// openStates are ESTABLISHED, FIN_WAIT1, FIN_WAIT2 and CLOSE_WAIT, as /proc numbers them.
var openStates = []string{"01", "04", "05", "08"}

// Connections lists the open TCP connections that leave the sandbox.
func Connections() []*guestv1.Connection {
	// An IPv6 socket can have an IPv4 connection.
	return connectionsIn("/proc/net/tcp", "/proc/net/tcp6")
}

func connectionsIn(tables ...string) (found []*guestv1.Connection) {
	for _, table := range tables {
		file, err := os.Open(table)
		if err != nil {
			continue
		}
		for lines := bufio.NewScanner(file); len(found) < guestnet.MaxConnections && lines.Scan(); {
			fields := strings.Fields(lines.Text())
			if len(fields) < 4 || !slices.Contains(openStates, fields[3]) {
				continue
			}
			local, remote := parseEndpoint(fields[1]), parseEndpoint(fields[2])
			if local.Addr() == guestnet.Guest.Addr() && remote.Addr() != local.Addr() {
				found = append(found, &guestv1.Connection{LocalPort: uint32(local.Port()), Remote: remote.String()})
			}
		}
		file.Close()
	}
	return found
}

// parseEndpoint reads ADDRESS:PORT in hexadecimal, where each word of the address
// was printed as a number.
func parseEndpoint(text string) netip.AddrPort {
	addressText, portText, _ := strings.Cut(text, ":")
	raw, _ := hex.DecodeString(addressText)
	for i := 0; i+4 <= len(raw); i += 4 {
		binary.NativeEndian.PutUint32(raw[i:], binary.BigEndian.Uint32(raw[i:]))
	}
	address, _ := netip.AddrFromSlice(raw)
	port, _ := strconv.ParseUint(portText, 16, 16)
	return netip.AddrPortFrom(address.Unmap(), uint16(port))
}
