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
	"github.com/coppice/coppice/services/scheduler/internal/store/approvalstore"
)

const (
	postTimeout = 15 * time.Second
	// maxConcurrentPosts is for each organisation.
	maxConcurrentPosts = 16
	// maxPostAge bounds the queue of a webhook that cannot keep up: older posts are dropped.
	maxPostAge = time.Hour
)

// retryDelays has the wait before each retry.
var retryDelays = []time.Duration{time.Second, 10 * time.Second, time.Minute, 5 * time.Minute, 20 * time.Minute}

// newTransport uses no proxy and follows no redirect, so the dialer checks every address.
func newTransport(dialer *upstream.Dialer) *http.Transport {
	return &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: dialer.Roots}, DisableKeepAlives: true, MaxResponseHeaderBytes: 64 << 10,
		DialContext: dialer.DialContext,
	}
}

// queuePost queues the approval's new state for the webhook, if there is one.
func (c *change) queuePost(ctx context.Context, a *approvalstore.Approval) error {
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
	c.txn.PutMessage(&approvalstore.Message{ID: "msg_" + rand.Text(), Post: &recordv1.Post{Body: body, CreateTime: timestamppb.Now()}}, time.Now())
	return err
}

// postDue sends an organisation's posts in the background, so that a slow webhook does not delay
// other organisations.
func (s *Service) postDue(ctx context.Context, org string) error {
	if _, busy := s.delivering.LoadOrStore(org, true); busy {
		return nil
	}
	posts, err := s.store.DueMessages(ctx, org, maxConcurrentPosts)
	go func() {
		defer s.delivering.Delete(org)
		for len(posts) > 0 {
			var round errgroup.Group
			for _, post := range posts {
				round.Go(func() error { return s.deliver(ctx, org, post) })
			}
			err := round.Wait()
			if posts = nil; err == nil {
				posts, err = s.store.DueMessages(ctx, org, maxConcurrentPosts)
			}
			if err != nil && ctx.Err() == nil {
				slog.Warn("could not send approvals to the webhook", "organisation", org, "error", err)
			}
		}
	}()
	return err
}

// deliver makes a post's next attempt, unless another scheduler is making it.
func (s *Service) deliver(ctx context.Context, org string, post *approvalstore.Message) error {
	post.Attempts++
	claim := s.store.Begin(org)
	claim.PutMessage(post, time.Now().Add(2*postTimeout))
	if err := claim.Commit(ctx); errors.Is(err, store.ErrConflict) {
		return nil
	} else if err != nil {
		return err
	}
	stored, err := s.store.ApprovalSettings(ctx, org)
	if err != nil {
		return err
	}
	var problem string
	if stored.GetSettings().GetWebhook() != nil && time.Since(post.GetCreateTime().AsTime()) < maxPostAge {
		problem = s.send(ctx, org, stored, post)
		err = s.editSettings(ctx, org, func(now *approvalstore.Settings) bool {
			webhook := now.GetSettings().GetWebhook()
			if webhook == nil || now.GetSecretNote() != stored.GetSecretNote() || webhook.GetProblem() == problem {
				return false
			}
			webhook.Problem = problem
			return true
		})
	}
	outcome := s.store.Begin(org)
	if attempts := int(post.GetAttempts()); problem == "" || attempts > len(retryDelays) {
		outcome.DeleteMessage(post.ID)
	} else {
		outcome.DelayMessage(post.ID, time.Now().Add(retryDelays[attempts-1]))
	}
	return cmp.Or(outcome.Commit(ctx), err)
}

// send returns "" on success, or else what went wrong. The text omits the URL, which may be secret.
func (s *Service) send(ctx context.Context, org string, stored *approvalstore.Settings, post *approvalstore.Message) (problem string) {
	ctx, cancel := context.WithTimeout(ctx, postTimeout)
	defer cancel()
	secret, err := s.secret(ctx, org, stored)
	if err != nil {
		return status.Convert(err).Message()
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, stored.GetSettings().GetWebhook().GetUrl(), bytes.NewReader(post.GetBody()))
	if err != nil {
		return "its URL is not valid"
	}
	now, signature := strconv.FormatInt(time.Now().Unix(), 10), hmac.New(sha256.New, secret)
	fmt.Fprintf(signature, "%s.%s.%s", post.ID, now, post.GetBody())
	request.Header = http.Header{
		"Content-Type": {"application/json"}, "User-Agent": {"coppice"},
		"Webhook-Id": {post.ID}, "Webhook-Timestamp": {now}, "Webhook-Signature": {"v1," + base64.StdEncoding.EncodeToString(signature.Sum(nil))},
	}
	response, err := s.transport.RoundTrip(request)
	if err != nil {
		return upstream.DescribeError(err)
	}
	defer response.Body.Close()
	if response.StatusCode/100 != 2 {
		return fmt.Sprintf("it answered with the status %d", response.StatusCode)
	}
	return ""
}
