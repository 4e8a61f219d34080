package approvals

import (
	"bytes"
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/enum"
	"github.com/coppice/coppice/internal/upstream"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	postTimeout = 15 * time.Second
	// postsAtOnce is how many of an organisation's posts are under way.
	postsAtOnce = 16
	// staleAfter bounds the queue of a webhook that cannot keep up.
	staleAfter = time.Hour
)

// retryDelays follow each attempt but the last.
var retryDelays = []time.Duration{time.Second, 10 * time.Second, time.Minute, 5 * time.Minute, 20 * time.Minute}

// transport uses no proxy and follows no redirect, so each address passes the guard.
func transport(dialer *upstream.Dialer) *http.Transport {
	return &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: dialer.Roots}, DisableKeepAlives: true, MaxResponseHeaderBytes: 64 << 10,
		DialContext: dialer.DialContext,
	}
}

// queuePost has the webhook, if there is one, told of the approval as the change leaves it.
func (c *change) queuePost(ctx context.Context, a *store.Approval) error {
	settings, err := c.Settings(ctx, c.org)
	if settings.GetWebhook() == nil {
		return err
	}
	data, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(a.Approval)
	if err != nil {
		return err
	}
	body, err := json.Marshal(map[string]any{
		"type": "approval." + enum.Name(a.GetState()), "timestamp": time.Now().UTC(), "organisation": c.org, "data": json.RawMessage(data),
	})
	c.txn.PutPost(&store.Post{ID: "msg_" + rand.Text(), Post: &recordv1.Post{Body: body, CreateTime: timestamppb.Now()}}, time.Now())
	return err
}

// postDue sends an organisation's posts in the background, so that a slow webhook delays no other.
func (d *Desk) postDue(ctx context.Context, org string) error {
	if _, busy := d.posting.LoadOrStore(org, true); busy {
		return nil
	}
	posts, err := d.store.DuePosts(ctx, org, postsAtOnce)
	go func() {
		defer d.posting.Delete(org)
		for len(posts) > 0 {
			var round errgroup.Group
			for _, post := range posts {
				round.Go(func() error { return d.deliver(ctx, org, post) })
			}
			err := round.Wait()
			if posts = nil; err == nil {
				posts, err = d.store.DuePosts(ctx, org, postsAtOnce)
			}
			if err != nil && ctx.Err() == nil {
				slog.Warn("could not post approvals", "organisation", org, "error", err)
			}
		}
	}()
	return err
}

// deliver makes a post's next attempt, unless another scheduler is making it.
func (d *Desk) deliver(ctx context.Context, org string, post *store.Post) error {
	post.Attempts++
	claim := d.store.Begin(org)
	claim.PutPost(post, time.Now().Add(2*postTimeout))
	if err := claim.Commit(ctx); errors.Is(err, store.ErrConflict) {
		return nil
	} else if err != nil {
		return err
	}
	kept, err := d.store.ApprovalSettings(ctx, org)
	if err != nil {
		return err
	}
	var problem string
	if kept.GetSettings().GetWebhook() != nil && time.Since(post.GetCreateTime().AsTime()) < staleAfter {
		problem = d.send(ctx, org, kept, post)
		err = d.edit(ctx, org, func(now *store.ApprovalSettings) bool {
			webhook := now.GetSettings().GetWebhook()
			if webhook == nil || now.GetSecretNote() != kept.GetSecretNote() || webhook.GetProblem() == problem {
				return false
			}
			webhook.Problem = problem
			return true
		})
	}
	outcome := d.store.Begin(org)
	if attempts := int(post.GetAttempts()); problem == "" || attempts > len(retryDelays) {
		outcome.DeletePost(post.ID)
	} else {
		outcome.DelayPost(post.ID, time.Now().Add(retryDelays[attempts-1]))
	}
	return cmp.Or(outcome.Commit(ctx), err)
}

// send returns why the webhook has not taken a post, in words that quote no URL.
func (d *Desk) send(ctx context.Context, org string, kept *store.ApprovalSettings, post *store.Post) (problem string) {
	ctx, cancel := context.WithTimeout(ctx, postTimeout)
	defer cancel()
	secret, err := d.secret(ctx, org, kept)
	if err != nil {
		return status.Convert(err).Message()
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, kept.GetSettings().GetWebhook().GetUrl(), bytes.NewReader(post.GetBody()))
	if err != nil {
		return "its URL is not valid"
	}
	now, signature := strconv.FormatInt(time.Now().Unix(), 10), hmac.New(sha256.New, secret)
	fmt.Fprintf(signature, "%s.%s.%s", post.ID, now, post.GetBody())
	request.Header = http.Header{
		"Content-Type": {"application/json"}, "User-Agent": {"coppice"},
		"Webhook-Id": {post.ID}, "Webhook-Timestamp": {now}, "Webhook-Signature": {"v1," + base64.StdEncoding.EncodeToString(signature.Sum(nil))},
	}
	response, err := d.web.RoundTrip(request)
	if err != nil {
		return upstream.DescribeError(err)
	}
	defer response.Body.Close()
	if response.StatusCode/100 != 2 {
		return fmt.Sprintf("it answered with the status %d", response.StatusCode)
	}
	return ""
}
