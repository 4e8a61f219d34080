package telemetry

import (
	"log/slog"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	model "github.com/prometheus/client_model/go"
	"google.golang.org/protobuf/reflect/protoreflect"
)

const (
	namespace  = "coppice"
	maxScrapes = 8
	scrapeTime = 30 * time.Second
)

// latencies are histogram buckets in seconds, from a command in a running sandbox to a large
// upload.
var latencies = []float64{.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 300}

// NewCounter registers the counter coppice_NAME.
func NewCounter(name, help string, labels ...string) *prometheus.CounterVec {
	return promauto.NewCounterVec(prometheus.CounterOpts{Namespace: namespace, Name: name, Help: help}, labels)
}

// NewLatency registers the histogram coppice_NAME, in seconds.
func NewLatency(name, help string, labels ...string) *prometheus.HistogramVec {
	return promauto.NewHistogramVec(prometheus.HistogramOpts{Namespace: namespace, Name: name, Help: help, Buckets: latencies}, labels)
}

// Scrape collects the metrics that are computed when Prometheus scrapes.
type Scrape chan<- prometheus.Metric

// OnScrape registers read to be called for each scrape.
func OnScrape(read func(Scrape)) { prometheus.MustRegister(scraper(read)) }

type scraper func(Scrape)

func (scraper) Describe(chan<- *prometheus.Desc)           {}
func (s scraper) Collect(metrics chan<- prometheus.Metric) { s(metrics) }

// Put reports a value of coppice_NAME: a counter if the name ends in _total, and otherwise a gauge.
// labels alternates names and values.
func (s Scrape) Put(name, help string, value float64, labels ...string) {
	kind, labelValues := prometheus.GaugeValue, prometheus.Labels{}
	if strings.HasSuffix(name, "_total") {
		kind = prometheus.CounterValue
	}
	for ; len(labels) > 0; labels = labels[2:] {
		labelValues[labels[0]] = strings.ToValidUTF8(labels[1], "?")
	}
	s <- prometheus.MustNewConstMetric(prometheus.NewDesc(namespace+"_"+name, help, nil, labelValues), kind, value)
}

// BoolValue returns 1 for true and 0 for false.
func BoolValue(b bool) float64 {
	if b {
		return 1
	}
	return 0
}

// EnumLabel returns an enum value's name in lower case, without prefix.
func EnumLabel(value protoreflect.Enum, prefix string) string {
	known := value.Descriptor().Values().ByNumber(value.Number())
	if known == nil {
		return unknown
	}
	return strings.ToLower(strings.TrimPrefix(string(known.Name()), prefix))
}

// serveMetrics adds a service label to every series, so that series look the same whether a host's
// services are one scrape target or several.
func serveMetrics(listener net.Listener, service string) error {
	labelled := prometheus.GathererFunc(func() ([]*model.MetricFamily, error) {
		families, err := prometheus.DefaultGatherer.Gather()
		for _, family := range families {
			for _, metric := range family.GetMetric() {
				metric.Label = append([]*model.LabelPair{{Name: new("service"), Value: &service}}, metric.GetLabel()...)
			}
		}
		return families, err
	})
	routes := http.NewServeMux()
	routes.Handle("GET /metrics", promhttp.HandlerFor(labelled, promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes}))
	server := &http.Server{
		Handler: routes, ReadTimeout: scrapeTime, WriteTimeout: scrapeTime,
		ErrorLog: slog.NewLogLogger(slog.Default().Handler(), slog.LevelDebug),
	}
	return server.Serve(listener)
}
