// Command load is the HTTPS client of the benchmarks. It sends $TOKEN as a bearer
// token, and prints each request's latency in nanoseconds, as a JSON array.
package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
)

// warmUp is left out. The connections are made before it.
const warmUp = 500 * time.Millisecond

func main() {
	host := flag.String("host", "", "the server's `name`")
	connect := flag.String("connect", "", "dial this `address` and not the name")
	connections := flag.Int("connections", 1, "how many requests are under way")
	duration := flag.Duration("time", time.Second, "how long to measure")
	flag.Parse()

	clients := make([]*client, *connections)
	for i := range clients {
		clients[i] = newClient(*host, *connect)
		if err := clients[i].get(); err != nil {
			log.Fatal(err)
		}
	}
	from := time.Now().Add(warmUp)
	latencies := make([][]time.Duration, len(clients))
	var group errgroup.Group
	for i, c := range clients {
		group.Go(func() (err error) {
			latencies[i], err = c.repeat(from, from.Add(*duration))
			return err
		})
	}
	if err := group.Wait(); err != nil {
		log.Fatal(err)
	}
	if err := json.NewEncoder(os.Stdout).Encode(slices.Concat(latencies...)); err != nil {
		log.Fatal(err)
	}
}

// client keeps one HTTP/1.1 connection open.
type client struct {
	http.Client
	url, authorization string
	sent               int
}

func newClient(host, connect string) *client {
	dial := func(ctx context.Context, network, address string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, cmp.Or(connect, address))
	}
	return &client{
		Client: http.Client{Transport: &http.Transport{DialContext: dial}, Timeout: time.Minute},
		url:    "https://" + host + "/" + rand.Text(), authorization: "Bearer " + os.Getenv("TOKEN"),
	}
}

// repeat returns the latencies of the requests that ended between two moments.
func (c *client) repeat(from, until time.Time) (latencies []time.Duration, err error) {
	for {
		began := time.Now()
		if err := c.get(); err != nil {
			return nil, err
		}
		switch ended := time.Now(); {
		case ended.After(until):
			return latencies, nil
		case ended.After(from):
			latencies = append(latencies, ended.Sub(began))
		}
	}
}

// get asks for a new path each time, so that no cached decision answers for the policy.
func (c *client) get() error {
	c.sent++
	request, err := http.NewRequest(http.MethodGet, fmt.Sprint(c.url, "/", c.sent), nil)
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", c.authorization)
	response, err := c.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		body, _ := io.ReadAll(response.Body)
		return fmt.Errorf("%s: %.200s", response.Status, body)
	}
	_, err = io.Copy(io.Discard, response.Body)
	return err
}
