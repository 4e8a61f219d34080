package docker

import (
	"bufio"
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"time"
)

const (
	engineSocket = "/var/run/docker.sock"
	// engineTimeout allows for a daemon that is still starting its containers.
	engineTimeout = time.Minute
)

// container is what Docker's API says about one.
type container struct {
	ID, Name        string
	NetworkSettings struct{ Networks map[string]endpoint }
	// external is set if one of its networks leads out.
	external bool
}

// endpoint is a container's membership of a network.
type endpoint struct {
	NetworkID, EndpointID string
	IPAddress             netip.Addr
	// Aliases are its extra names, and DNSNames all of them, from Docker 25 on. Links are NAME:ALIAS.
	Aliases, DNSNames, Links []string
}

// engine asks Docker's daemon. Docker's client, or even Go's, would make the guest daemon much larger.
type engine struct {
	mu        sync.Mutex
	inspected map[string]container
}

// containers returns the running containers by id, and the one named own even if it is still starting.
func (e *engine) containers(own string) (map[string]container, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	var listed []container
	if err := get("/containers/json", &listed); err != nil {
		return nil, err
	}
	// The list lacks aliases. Inspecting waits for a container's lock, so it is done only after a change.
	found := map[string]container{}
	for _, c := range listed {
		known, ok := e.inspected[c.ID]
		if ok && maps.EqualFunc(c.NetworkSettings.Networks, known.NetworkSettings.Networks, func(a, b endpoint) bool { return a.EndpointID == b.EndpointID }) {
			found[c.ID] = known
		} else if inspected, err := inspect(c.ID); err == nil { // It may have just been removed.
			found[c.ID] = inspected
		}
	}
	if _, ok := found[own]; !ok {
		inspected, err := inspect(own)
		if err != nil {
			return nil, err
		}
		found[own] = inspected
	}
	e.inspected = found
	return found, nil
}

func inspect(id string) (c container, _ error) {
	if err := get("/containers/"+id+"/json", &c); err != nil {
		return c, err
	}
	for _, e := range c.NetworkSettings.Networks {
		var network struct{ Internal bool }
		if err := get("/networks/"+e.NetworkID, &network); err != nil {
			return c, err
		}
		c.external = c.external || !network.Internal
	}
	return c, nil
}

func get(path string, result any) error {
	conn, err := net.Dial("unix", engineSocket)
	if err != nil {
		return err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(engineTimeout))
	if _, err := fmt.Fprintf(conn, "GET %s HTTP/1.0\r\n\r\n", path); err != nil {
		return err
	}
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("ask Docker for %s: %s", path, response.Status)
	}
	return json.NewDecoder(response.Body).Decode(result)
}
