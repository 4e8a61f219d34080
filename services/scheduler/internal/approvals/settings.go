package approvals

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"net/url"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/rpc"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const secretBytes = 32

// Settings reads an organisation's settings, with their defaults.
func (d *Desk) Settings(ctx context.Context, org string) (*coppicev1.ApprovalSettings, error) {
	kept, err := d.store.ApprovalSettings(ctx, org)
	return &coppicev1.ApprovalSettings{
		Timeout: cmp.Or(kept.GetSettings().GetTimeout(), durationpb.New(defaultTimeout)), Webhook: kept.GetSettings().GetWebhook(),
	}, err
}

// edit changes the settings, if change says that it has.
func (d *Desk) edit(ctx context.Context, org string, change func(*store.ApprovalSettings) bool) error {
	for {
		kept, err := d.store.ApprovalSettings(ctx, org)
		if err != nil || !change(kept) {
			return err
		}
		txn := d.store.Begin(org)
		txn.PutApprovalSettings(kept)
		if err := txn.Commit(ctx); !errors.Is(err, store.ErrConflict) {
			return err
		}
	}
}

// SetTimeout sets how long new requests wait.
func (d *Desk) SetTimeout(ctx context.Context, org string, timeout *durationpb.Duration) error {
	return d.edit(ctx, org, func(kept *store.ApprovalSettings) bool {
		kept.Settings.Timeout = timeout
		return true
	})
}

// SetWebhook sets the webhook with a new secret, which is the same for a repeat of the request.
func (d *Desk) SetWebhook(ctx context.Context, org string, req *coppicev1.SetWebhookRequest) (*coppicev1.SetWebhookResponse, error) {
	if address, err := url.Parse(req.GetUrl()); err != nil || address.Scheme != "https" || address.Hostname() == "" || address.User != nil {
		return nil, status.Error(codes.InvalidArgument, "the webhook must be an https URL, with no user or password")
	}
	secret := make([]byte, secretBytes)
	_, _ = rand.Read(secret)
	note := ids.Call.For(req.GetRequestId())
	put, err := d.notes.PutNote(ctx, &credentialsv1.PutNoteRequest{Subject: secretsOwner(org), Key: note, Value: secret, IfAbsent: true})
	if err != nil {
		return nil, rpc.Wrap(err, "keep the webhook's secret")
	}
	webhook := &coppicev1.Webhook{Url: req.GetUrl(), UpdateTime: timestamppb.Now()}
	err = d.edit(ctx, org, func(kept *store.ApprovalSettings) bool {
		kept.Settings.Webhook, kept.SecretNote = webhook, note
		return true
	})
	return &coppicev1.SetWebhookResponse{Webhook: webhook, Secret: "whsec_" + base64.StdEncoding.EncodeToString(put.GetValue())}, err
}

// DeleteWebhook stops all posts.
func (d *Desk) DeleteWebhook(ctx context.Context, org string) error {
	return d.edit(ctx, org, func(kept *store.ApprovalSettings) bool {
		kept.Settings.Webhook, kept.SecretNote = nil, ""
		return true
	})
}

// secretsOwner is a lineage that no session has, so that no gateway of a fleet is given its notes.
func secretsOwner(org string) *credentialsv1.Subject {
	return &credentialsv1.Subject{Organisation: org, LineageId: "webhook"}
}

func (d *Desk) secret(ctx context.Context, org string, kept *store.ApprovalSettings) ([]byte, error) {
	note, err := d.notes.GetNote(ctx, &credentialsv1.GetNoteRequest{Subject: secretsOwner(org), Key: kept.GetSecretNote()}, grpc.WaitForReady(true))
	return note.GetValue(), rpc.Wrap(err, "read the webhook's secret")
}

// renewSecret reads the secret, since a note that is not read for a year is forgotten.
func (d *Desk) renewSecret(ctx context.Context, org string) error {
	kept, err := d.store.ApprovalSettings(ctx, org)
	if err == nil && kept.GetSettings().GetWebhook() != nil {
		_, err = d.secret(ctx, org, kept)
	}
	return err
}
