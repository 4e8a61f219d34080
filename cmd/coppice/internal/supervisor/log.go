package supervisor

import (
	"io"
	"path/filepath"
	"strings"

	"gopkg.in/natefinch/lumberjack.v2"
)

const (
	logMiB     = 16
	oldLogs    = 2
	errorLines = 8
	errorBytes = 4096
)

// logPath is where a program's newest output is.
func logPath(dir, name string) string { return filepath.Join(dir, name+".log") }

// openLog returns a log that is rotated as it grows.
func openLog(dir, name string) io.WriteCloser {
	return &lumberjack.Logger{Filename: logPath(dir, name), MaxSize: logMiB, MaxBackups: oldLogs}
}

// recorder logs one run of a program, and keeps the end of its output for error messages.
type recorder struct {
	log  io.Writer
	tail []byte
}

// Write never fails: that would close the pipe, and a full disk would then kill
// the program with SIGPIPE.
func (r *recorder) Write(data []byte) (int, error) {
	_, _ = r.log.Write(data)
	r.tail = append(r.tail, data...)
	r.tail = r.tail[max(0, len(r.tail)-errorBytes):]
	return len(data), nil
}

func (r *recorder) lastLines() string {
	lines := strings.Split(strings.TrimSpace(string(r.tail)), "\n")
	return strings.Join(lines[max(0, len(lines)-errorLines):], "\n")
}
