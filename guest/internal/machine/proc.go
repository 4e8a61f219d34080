package machine

import (
	"bufio"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"iter"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/coppice/coppice/internal/guestnet"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
)

// Alone reports whether the daemon is the only process. It returns false if it cannot tell.
func Alone() bool {
	pids, err := Processes()
	return len(pids) == 0 && err == nil
}

// Processes lists all processes except the daemon and kernel threads.
func Processes() (pids []int, _ error) {
	entries, err := os.ReadDir("/proc")
	found := false
	for _, entry := range entries {
		if pid, _ := strconv.Atoi(entry.Name()); pid == 1 {
			found = true
		} else if pid > 1 && !isKernelThread(entry.Name()) {
			pids = append(pids, pid)
		}
	}
	if err == nil && !found {
		err = errors.New("/proc is not mounted")
	}
	return pids, err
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

// tcpTables includes tcp6, since an IPv6 socket can carry an IPv4 connection.
var tcpTables = []string{"/proc/net/tcp", "/proc/net/tcp6"}

// Connections lists the open TCP connections that leave the sandbox.
func Connections() []*guestv1.Connection { return connectionsIn(tcpTables...) }

func connectionsIn(tables ...string) (found []*guestv1.Connection) {
	for fields := range rows(tables...) {
		if len(found) == guestnet.MaxConnections {
			break
		}
		if len(fields) < 4 || !slices.Contains(openStates, fields[3]) {
			continue
		}
		local, remote := parseEndpoint(fields[1]), parseEndpoint(fields[2])
		if isOutbound(local, remote) {
			found = append(found, &guestv1.Connection{LocalPort: uint32(local.Port()), Remote: remote.String()})
		}
	}
	return found
}

// SocketKind is what a socket is used for.
type SocketKind int

// The kinds of socket. Any other, and any other file, is zero.
const (
	TCPListener SocketKind = iota + 1
	UnixListener
	// LocalConnection is a TCP connection with both ends in the sandbox.
	LocalConnection
	OutboundConnection
)

// Sockets returns the kind of each open socket, keyed by its link target in /proc/PID/fd.
func Sockets() map[string]SocketKind {
	const established, listening, acceptsConnections = "01", "0A", "00010000"
	kinds := map[string]SocketKind{}
	name := func(inode string) string { return "socket:[" + inode + "]" }
	for fields := range rows(tcpTables...) {
		switch {
		case len(fields) < 10:
		case fields[3] == listening:
			kinds[name(fields[9])] = TCPListener
		case fields[3] == established && isOutbound(parseEndpoint(fields[1]), parseEndpoint(fields[2])):
			kinds[name(fields[9])] = OutboundConnection
		case fields[3] == established:
			kinds[name(fields[9])] = LocalConnection
		}
	}
	for fields := range rows("/proc/net/unix") {
		if len(fields) >= 7 && fields[3] == acceptsConnections {
			kinds[name(fields[6])] = UnixListener
		}
	}
	return kinds
}

// isOutbound reports whether a connection leaves the sandbox.
func isOutbound(local, remote netip.AddrPort) bool {
	return local.Addr() == guestnet.Guest.Addr() && remote.Addr() != local.Addr()
}

// SegmentsSent returns the number of TCP segments sent, including over loopback.
func SegmentsSent() uint64 {
	column := -1
	for fields := range rows("/proc/net/snmp") {
		switch {
		case len(fields) == 0 || fields[0] != "Tcp:":
		case column < 0:
			column = slices.Index(fields, "OutSegs")
		case column < len(fields):
			count, _ := strconv.ParseUint(fields[column], 10, 64)
			return count
		}
	}
	return 0
}

// rows yields the fields of each line of the tables that can be read.
func rows(tables ...string) iter.Seq[[]string] {
	return func(yield func([]string) bool) {
		for _, table := range tables {
			file, err := os.Open(table)
			if err != nil {
				continue
			}
			defer file.Close()
			for lines := bufio.NewScanner(file); lines.Scan(); {
				if !yield(strings.Fields(lines.Text())) {
					return
				}
			}
		}
	}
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
