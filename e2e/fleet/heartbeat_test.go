package fleet

import (
	"bufio"
	"fmt"
	"net"

	"github.com/coppice/coppice/e2e/history"
)

const heartbeatHost, heartbeatPort = "heartbeat.fleet.test", 7000

// heartbeatScript sends the session's id four times a second, and starts no process to do so.
// A sandbox that starts from a snapshot finds the connection reset, and opens its own.
var heartbeatScript = fmt.Sprintf(`
exec 8>>/dev/shm/heartbeat && flock --nonblock 8 && mkfifo /dev/shm/never && exec 9<>/dev/shm/never || exit
trap '' PIPE
until read -t 0.25 <&9; do
	read -r id </proc/sys/kernel/hostname
	echo $id >&3 || command exec 3<>/dev/tcp/%s/%d
done 2>/dev/null`, heartbeatHost, heartbeatPort)

// receiveHeartbeats serves one node's listener, which that node can still reach when its link is cut.
func receiveHeartbeats(node string, listener net.Listener, heartbeats *history.Heartbeats) {
	for number := 0; ; number++ {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			for lines := bufio.NewReader(conn); ; {
				id, _, err := lines.ReadLine()
				if err != nil {
					return
				}
				// Delayed heartbeats arrive together, and count as one.
				if lines.Buffered() == 0 {
					heartbeats.Record(string(id), fmt.Sprint("connection ", number, " on node ", node))
				}
			}
		}()
	}
}
