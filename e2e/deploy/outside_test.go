//go:build deploy

package deploy

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/site"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/e2e/tour"
)

// externalServers is all that a deployment can reach: the tour's site, and a server that receives
// requests from sessions and posts from the approval webhook.
type externalServers struct {
	tour   *tour.Site
	office *site.Site
	notes  atomic.Int32
	// posts holds an approval's id by the type of the post.
	posts sync.Map
}

func newExternalServers(t *testing.T) *externalServers {
	o, routes := &externalServers{}, http.NewServeMux()
	routes.HandleFunc("POST /notes", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "note ", o.notes.Add(1)) })
	routes.HandleFunc("POST /hook", func(_ http.ResponseWriter, r *http.Request) {
		var post struct {
			Type string
			Data struct{ ID string }
		}
		assert.NoError(t, json.NewDecoder(r.Body).Decode(&post))
		o.posts.Store(post.Type, post.Data.ID)
	})
	var err error
	o.tour, err = tour.Serve(hub, t.TempDir())
	require.NoError(t, err)
	t.Cleanup(func() { _ = o.tour.Close() })
	o.office, err = site.ServeAt(hub, "office.example.test", t.TempDir(), routes)
	require.NoError(t, err)
	t.Cleanup(func() { _ = o.office.Close() })
	return o
}

// gateway is that section of the settings, for gateways and schedulers.
func (o *externalServers) gateway() map[string]any {
	return map[string]any{
		"resolve":  []string{o.tour.Name + ":443=" + o.tour.Address, o.office.Name + ":443=" + o.office.Address},
		"ca_files": []string{o.tour.CAFile, o.office.CAFile},
		"resolver": o.tour.Resolver(),
	}
}

func (o *externalServers) awaitPost(t *testing.T, kind string) string {
	var id any
	require.Eventually(t, func() (posted bool) {
		id, posted = o.posts.Load(kind)
		return posted
	}, stack.Scaled(time.Minute), 50*time.Millisecond, "the webhook got no %s", kind)
	return id.(string)
}

// checkApprovals has a gateway hold a request at a scheduler, which tells the webhook.
func (o *externalServers) checkApprovals(t *testing.T, user *stack.Stack) {
	url := "https://" + o.office.Name
	must(t, user, "approvals", "webhook", "set", url+"/hook")
	approver := must(t, user, "key", "create", "inbox", "--role", "approver")
	session := must(t, user, "create", "--policy", "@ask-before-write", "--allow", o.office.Name)
	var answer strings.Builder
	request := user.Command(t.Context(), "exec", session, "--", "curl", "-sS", "-d", "hello", url+"/notes")
	request.Stdout = &answer
	require.NoError(t, request.Start())

	approve := user.Command(t.Context(), "approvals", "approve", o.awaitPost(t, "approval.pending"))
	require.Zero(t, o.notes.Load(), "the request did not wait")
	approve.Env = append(approve.Env, "COPPICE_API_KEY="+approver)
	output, err := approve.CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.NoError(t, request.Wait())
	require.Equal(t, "note 1", answer.String())
	o.awaitPost(t, "approval.approved")
	must(t, user, "rm", session)
}
