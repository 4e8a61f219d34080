package client

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"github.com/joho/godotenv"

	"github.com/coppice/coppice/internal/textfile"
)

// DefaultDataDir is where `coppice up` keeps a stack unless told otherwise.
const DefaultDataDir = "/var/lib/coppice"

const (
	envAddr    = "COPPICE_ADDR"
	envAPIKey  = "COPPICE_API_KEY"
	envCAFile  = "COPPICE_CA_FILE"
	envEdge    = "COPPICE_EDGE_URL"
	envDataDir = "COPPICE_DATA_DIR"
)

var errNoEdge = fmt.Errorf("the edge's address is not known: set %s to its scheme and domain, such as https://sandboxes.example.com", envEdge)

// Config says where Coppice is and who is calling.
type Config struct {
	// Addr is HOST:PORT, or those of several schedulers with commas between. Unless
	// all are on loopback, they are reached over TLS. file:PATH stands for the addresses
	// in a file, which is read again every second.
	Addr string
	// APIKey is sent with every call.
	APIKey string
	// CAFile holds the PEM certificates to trust in place of the system's. With
	// it, loopback is reached over TLS too.
	CAFile string
	// EdgeURL is the scheme and domain of sessions' ports, for PortURL.
	EdgeURL string
	// RetryFor is how long an outage may last before a call gives up. Zero means
	// a minute, or an hour for a call whose session `coppice down` has suspended. A
	// negative value turns retries off. A server that has never been reached gets two
	// seconds at most.
	RetryFor time.Duration
}

// FromEnvironment returns a client for COPPICE_ADDR, COPPICE_API_KEY, COPPICE_CA_FILE
// and COPPICE_EDGE_URL. Without COPPICE_ADDR, what is unset comes from the stack in
// COPPICE_DATA_DIR, or else in DefaultDataDir. So a local stack's key is never
// sent to another address.
func FromEnvironment() (*Client, error) {
	config := Config{Addr: getenv(envAddr), APIKey: getenv(envAPIKey), CAFile: getenv(envCAFile), EdgeURL: getenv(envEdge)}
	if config.Addr != "" {
		return New(config)
	}
	stack, err := StackConfig(cmp.Or(getenv(envDataDir), DefaultDataDir))
	if err != nil {
		return nil, err
	}
	stack.APIKey = cmp.Or(config.APIKey, stack.APIKey)
	stack.CAFile = cmp.Or(config.CAFile, stack.CAFile)
	stack.EdgeURL = cmp.Or(config.EdgeURL, stack.EdgeURL)
	return New(stack)
}

// getenv drops the trailing carriage return that an env file saved on Windows leaves.
func getenv(name string) string { return strings.TrimRight(os.Getenv(name), "\r\n") }

// StackConfig reads the client.env that `coppice up` wrote in dataDir. A relative
// COPPICE_CA_FILE is in that directory.
func StackConfig(dataDir string) (Config, error) {
	path := filepath.Join(dataDir, "client.env")
	text, err := textfile.Read(path)
	switch {
	case errors.Is(err, fs.ErrNotExist) && runtime.GOOS != "linux":
		return Config{}, fmt.Errorf("the address of Coppice is not known: set %s and %s", envAddr, envAPIKey)
	case errors.Is(err, fs.ErrNotExist):
		return Config{}, fmt.Errorf("no stack in %s: start one with `sudo coppice up`, or set %s, or %s and %s",
			dataDir, envDataDir, envAddr, envAPIKey)
	case err != nil:
		return Config{}, fmt.Errorf("%w: run as the user who started the stack, or set %s and %s", err, envAddr, envAPIKey)
	}
	values, err := godotenv.UnmarshalBytes(text)
	// The parser's error is left out because it quotes the file, including the key.
	if err != nil || values[envAddr] == "" {
		return Config{}, fmt.Errorf("%s must be NAME=value lines with %s: `sudo coppice up` writes it again", path, envAddr)
	}
	if ca := values[envCAFile]; ca != "" && !filepath.IsAbs(ca) {
		values[envCAFile] = filepath.Join(dataDir, ca)
	}
	return Config{Addr: values[envAddr], APIKey: values[envAPIKey], CAFile: values[envCAFile], EdgeURL: values[envEdge]}, nil
}
