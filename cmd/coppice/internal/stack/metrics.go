package stack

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

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/rpc"
)

const (
	// scrapeTime is within Prometheus' default, so that a service that hangs hides no other.
	scrapeTime = 5 * time.Second
	maxScrape  = 16 << 20
)

// Under a supervisor each service has its metrics on a socket, and metrics.listen is all of them.
func (s *stack) metricsSocket(v *service) string { return s.runtime("sock", v.name, "metrics.sock") }

// serveMetrics answers scrapes until it is closed.
func (s *stack) serveMetrics(conf config.Config) (io.Closer, error) {
	listener, err := rpc.ListenTCPOrUnix(conf.Metrics.Listen)
	if err != nil {
		return nil, fmt.Errorf("metrics.listen: %w", err)
	}
	sockets := map[string]string{}
	for _, v := range s.servicesOf(conf) {
		if v != redis {
			sockets[v.name] = s.metricsSocket(v)
		}
	}
	routes := http.NewServeMux()
	routes.Handle("GET /metrics", &hostMetrics{sockets: sockets})
	server := &http.Server{Handler: routes, ReadTimeout: 2 * scrapeTime, WriteTimeout: 6 * scrapeTime}
	go func() { _ = server.Serve(listener) }()
	return server, nil
}

// hostMetrics is the metrics of several services as one target.
type hostMetrics struct {
	// sockets are by service.
	sockets map[string]string
	// turn keeps many scrapes at once from reaching the services.
	turn sync.Mutex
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
	h.turn.Lock()
	defer h.turn.Unlock()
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
	client := http.Client{Timeout: scrapeTime, Transport: &http.Transport{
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
