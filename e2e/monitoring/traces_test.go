package monitoring

import (
	"encoding/hex"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	collector "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	otlp "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/e2e/stack"
)

const receiverKey = "Bearer of-the-receiver"

// receiver takes OTLP over HTTP.
type receiver struct {
	mu    sync.Mutex
	spans []span
}

type span struct {
	*otlp.Span
	// title is its service and its name.
	title string
}

func (r *receiver) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	var export collector.ExportTraceServiceRequest
	body, _ := io.ReadAll(request.Body)
	if request.URL.Path != "/v1/traces" || request.Header.Get("Authorization") != receiverKey || proto.Unmarshal(body, &export) != nil {
		w.WriteHeader(http.StatusBadRequest)
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, resource := range export.GetResourceSpans() {
		var service string
		for _, attribute := range resource.GetResource().GetAttributes() {
			if attribute.GetKey() == "service.name" {
				service = attribute.GetValue().GetStringValue()
			}
		}
		for _, scope := range resource.GetScopeSpans() {
			for _, one := range scope.GetSpans() {
				r.spans = append(r.spans, span{one, service + ": " + one.GetName()})
			}
		}
	}
}

// trace returns the spans of a trace, or of all.
func (r *receiver) trace(id string) (spans []span) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, one := range r.spans {
		if id == "" || hex.EncodeToString(one.GetTraceId()) == id {
			spans = append(spans, one)
		}
	}
	return spans
}

func TestACreateAndASuspendAreEachOneTrace(t *testing.T) {
	work(t)
	for id, wanted := range map[string][]string{
		createTrace: {
			"coppice-edge: POST /sandboxes", "coppice-scheduler: coppice.v1.SessionService/CreateSession", "coppice-scheduler: step start",
			"coppice-node: coppice.node.v1.SandboxService/StartSandbox",
		},
		suspendTrace: {
			"coppice-edge: POST /sandboxes/{id}/pause", "coppice-scheduler: suspend", "coppice-scheduler: step upload",
			"coppice-node: coppice.node.v1.SandboxService/TakeSnapshot", "coppice-isolation-" + stack.Isolation() + ": coppice.isolation.v1.IsolationService/Checkpoint",
			"coppice-snapshotter: coppice.snapshotter.v1.SnapshotterService/Store", "coppice-storage-local: coppice.storage.v1.StorageService/Put",
			"coppice-credentials: coppice.credentials.v1.KeyService/", "coppice-vault-local: coppice.vault.v1.VaultService/",
		},
	} {
		eventually(t, func(c *assert.CollectT) {
			titles, known := "", map[string]bool{"00000000000000aa": true}
			spans := theReceiver.trace(id)
			for _, one := range spans {
				titles, known[hex.EncodeToString(one.GetSpanId())] = titles+one.title+"\n", true
			}
			for _, title := range wanted {
				assert.Contains(c, titles, title)
			}
			for _, one := range spans {
				assert.True(c, known[hex.EncodeToString(one.GetParentSpanId())], "%s has no parent", one.title)
			}
		})
	}
	for _, one := range theReceiver.trace("") {
		assert.NotContains(t, one.String(), private)
		assert.NotRegexp(t, `FleetService|Health|WriteInput|ControlService|: tick`, one.title)
	}
}

func TestLogsAreJSONAndNameTheirTrace(t *testing.T) {
	work(t)
	var inTrace []string
	for _, service := range []string{"supervisor", "scheduler", "node", "snapshotter", "credentials", "gateway", "edge"} {
		text, err := os.ReadFile(filepath.Join(theStack.DataDir, "log", service+".log"))
		require.NoError(t, err)
		for line := range strings.Lines(string(text[:strings.LastIndex(string(text), "\n")+1])) {
			var record map[string]any
			require.NoError(t, json.Unmarshal([]byte(line), &record), line)
			assert.Equal(t, service, record["service"])
			if record["trace_id"] == suspendTrace {
				inTrace = append(inTrace, service)
			}
		}
	}
	assert.Subset(t, inTrace, []string{"scheduler", "node", "snapshotter"})
}
