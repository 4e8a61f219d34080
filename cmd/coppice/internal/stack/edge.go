package stack

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"strconv"

	"github.com/coppice/coppice/internal/apikey"
	"github.com/coppice/coppice/internal/config"
)

const (
	// edgeOffset leaves the ports after the API's to a fleet.
	edgeOffset = 3
	// defaultEdgeAddress is where that puts the edge beside the default API.
	defaultEdgeAddress = "127.0.0.1:7423"
)

// claimEdgeAddress gives an edge that has no address a port near the API's, or else any
// free one, on loopback.
func claimEdgeAddress(conf *config.Edge, api string) (err error) {
	if conf.Listen != "" {
		conf.Listen, err = freeAddress("--edge-listen", conf.Listen)
		return err
	}
	_, port, _ := net.SplitHostPort(api)
	if number, _ := strconv.Atoi(port); number != 0 {
		if conf.Listen, err = freeAddress("", fmt.Sprint("127.0.0.1:", number+edgeOffset)); err == nil {
			return nil
		}
	}
	conf.Listen, err = freeAddress("--edge-listen", "127.0.0.1:0")
	return err
}

// grantEdge gives the edge its files, and returns the variables by which clients find it.
func (s *stack) grantEdge(conf *config.Edge, ids identity) (string, error) {
	forEdge := owner{0, ids.group(edge), 0o640}
	conf.APIKeyFile, conf.StateDir = s.private(edge, "api.key"), s.stateDir(edge)
	err := writeFile(conf.APIKeyFile, []byte(ids.PlatformKey+"\n"), forEdge)

	_, port, _ := net.SplitHostPort(conf.Listen)
	if conf.BehindTLS && conf.Domain == "" {
		return "", errors.New("edge.behind_tls needs edge.domain, at which the proxy is reached")
	}
	// Browsers and curl take every name under localhost for loopback.
	address := cmp.Or(conf.Domain, fromHere(conf.Listen))
	conf.Domain = cmp.Or(conf.Domain, "localhost:"+port)
	if conf.TLS.CertFile != "" {
		pair, err := readPair(conf.TLS.CertFile, conf.TLS.KeyFile)
		if err != nil {
			return "", fmt.Errorf("edge.tls: %w", err)
		}
		conf.TLS = config.TLS{CertFile: s.private(edge, "cert.pem"), KeyFile: s.private(edge, "key.pem")}
		if err := errors.Join(writeFile(conf.TLS.CertFile, pair.Cert, forEdge), writeFile(conf.TLS.KeyFile, pair.Key, forEdge)); err != nil {
			return "", err
		}
	}
	// An address that E2B's SDKs are not given falls back to E2B's own.
	return fmt.Sprintf("COPPICE_EDGE_URL=%[1]s://%[3]s\nE2B_API_URL=%[1]s://%[2]s\nE2B_SANDBOX_URL=%[1]s://%[2]s\nE2B_VOLUME_API_URL=%[1]s://%[2]s\nE2B_DOMAIN=%[3]s\nE2B_API_KEY=%[4]s\n",
		conf.Scheme(), address, conf.Domain, apikey.ForE2B(ids.APIKey)), err
}
