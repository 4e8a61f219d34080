package supervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"

	model "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"

	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/rpc"
)

const (
	// scrapeTimeout is shorter than Prometheus' default, so that one hung service does not fail the whole scrape.
	scrapeTimeout = 5 * time.Second
	maxScrape     = 16 << 20
)

// serveMetrics answers scrapes until it is closed.
func serveMetrics(s *stack.Stack, conf config.Config) (io.Closer, error) {
	listener, err := rpc.ListenTCPOrUnix(conf.Metrics.Listen)
	if err != nil {
		return nil, fmt.Errorf("metrics.listen: %w", err)
	}
	sockets := map[string]string{}
	for _, v := range s.ServicesFor(conf) {
		if v != stack.Redis {
			sockets[v.Name] = s.MetricsSocket(v)
		}
	}
	routes := http.NewServeMux()
	routes.Handle("GET /metrics", &hostMetrics{sockets: sockets})
	server := &http.Server{Handler: routes, ReadTimeout: 2 * scrapeTimeout, WriteTimeout: 6 * scrapeTimeout}
	go func() { _ = server.Serve(listener) }()
	return server, nil
}

// hostMetrics merges the metrics of several services into one scrape target.
type hostMetrics struct {
	// sockets maps each service's name to its metrics socket.
	sockets map[string]string
	// mu lets only one scrape at a time reach the services.
	mu sync.Mutex
}

func (h *hostMetrics) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	format := expfmt.NewFormat(expfmt.TypeTextPlain)
	w.Header().Set("Content-Type", string(format))
	encoder := expfmt.NewEncoder(w, format)
	for _, family := range h.gather(r.Context()) {
		_ = encoder.Encode(family)
	}
}

func (h *hostMetrics) gather(ctx context.Context) []*model.MetricFamily {
	h.mu.Lock()
	defer h.mu.Unlock()
	names := slices.Sorted(maps.Keys(h.sockets))
	answers, failures := make([][]*model.MetricFamily, len(names)), make([]error, len(names))
	var scrapes sync.WaitGroup
	for i, name := range names {
		scrapes.Go(func() { answers[i], failures[i] = scrape(ctx, h.sockets[name]) })
	}
	scrapes.Wait()

	up := &model.MetricFamily{Name: new("coppice_service_up"), Help: new("Whether a service of `coppice up` answered."), Type: model.MetricType_GAUGE.Enum()}
	merged := map[string]*model.MetricFamily{up.GetName(): up}
	for i, name := range names {
		answered := 1.0
		if failures[i] != nil {
			answered = 0
		}
		up.Metric = append(up.Metric, &model.Metric{Label: []*model.LabelPair{{Name: new("service"), Value: &name}}, Gauge: &model.Gauge{Value: &answered}})
		for _, family := range answers[i] {
			if first := merged[family.GetName()]; first != nil {
				first.Metric = append(first.Metric, family.GetMetric()...)
			} else {
				merged[family.GetName()] = family
			}
		}
	}
	return slices.SortedFunc(maps.Values(merged), func(a, b *model.MetricFamily) int { return cmp.Compare(a.GetName(), b.GetName()) })
}

func scrape(ctx context.Context, socket string) (families []*model.MetricFamily, _ error) {
	client := http.Client{Timeout: scrapeTimeout, Transport: &http.Transport{
		DisableKeepAlives: true, DisableCompression: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", socket)
		},
	}}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://service/metrics", nil)
	if err != nil {
		return nil, err
	}
	format := expfmt.NewFormat(expfmt.TypeProtoDelim)
	request.Header.Set("Accept", string(format))
	response, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, errors.New(response.Status)
	}
	for decoder := expfmt.NewDecoder(io.LimitReader(response.Body, maxScrape), format); ; {
		family := &model.MetricFamily{}
		if err := decoder.Decode(family); errors.Is(err, io.EOF) {
			return families, nil
		} else if err != nil {
			return nil, err
		}
		families = append(families, family)
	}
}
