package approvals

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"net/url"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/rpc"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
	"github.com/coppice/coppice/services/scheduler/internal/store/approvalstore"
)

const (
	secretBytes           = 32
	secretRenewalInterval = 24 * time.Hour
)

// Settings reads an organisation's settings, with defaults filled in.
func (s *Service) Settings(ctx context.Context, org string) (*coppicev1.ApprovalSettings, error) {
	stored, err := s.store.ApprovalSettings(ctx, org)
	return &coppicev1.ApprovalSettings{
		Timeout: cmp.Or(stored.GetSettings().GetTimeout(), durationpb.New(defaultTimeout)), Webhook: stored.GetSettings().GetWebhook(),
	}, err
}

// editSettings applies change to the settings, and writes them if it returns true.
func (s *Service) editSettings(ctx context.Context, org string, change func(*approvalstore.Settings) bool) error {
	for {
		stored, err := s.store.ApprovalSettings(ctx, org)
		if err != nil || !change(stored) {
			return err
		}
		txn := s.store.Begin(org)
		txn.PutApprovalSettings(stored)
		if err := txn.Commit(ctx); !errors.Is(err, store.ErrConflict) {
			return err
		}
	}
}

// SetTimeout sets how long new requests wait for an answer.
func (s *Service) SetTimeout(ctx context.Context, org string, timeout *durationpb.Duration) error {
	return s.editSettings(ctx, org, func(stored *approvalstore.Settings) bool {
		stored.Settings.Timeout = timeout
		return true
	})
}

// SetWebhook sets the webhook and gives it a new secret. A retry gets the same secret.
func (s *Service) SetWebhook(ctx context.Context, org string, req *coppicev1.SetWebhookRequest) (*coppicev1.SetWebhookResponse, error) {
	if address, err := url.Parse(req.GetUrl()); err != nil || address.Scheme != "https" || address.Hostname() == "" || address.User != nil {
		return nil, status.Error(codes.InvalidArgument, "the webhook must be an https URL, with no user or password")
	}
	secret := make([]byte, secretBytes)
	_, _ = rand.Read(secret)
	note := ids.Call.For(req.GetRequestId())
	put, err := s.notes.PutNote(ctx, &gatewayv1.PutNoteRequest{Subject: secretsOwner(org), Key: note, Value: secret, IfAbsent: true})
	if err != nil {
		return nil, rpc.Wrap(err, "store the webhook's secret")
	}
	webhook := &coppicev1.Webhook{Url: req.GetUrl(), UpdateTime: timestamppb.Now()}
	err = s.editSettings(ctx, org, func(stored *approvalstore.Settings) bool {
		stored.Settings.Webhook, stored.SecretNote = webhook, note
		return true
	})
	return &coppicev1.SetWebhookResponse{Webhook: webhook, Secret: "whsec_" + base64.StdEncoding.EncodeToString(put.GetValue())}, err
}

// DeleteWebhook removes the webhook. Queued messages are then dropped.
func (s *Service) DeleteWebhook(ctx context.Context, org string) error {
	return s.editSettings(ctx, org, func(stored *approvalstore.Settings) bool {
		stored.Settings.Webhook, stored.SecretNote = nil, ""
		return true
	})
}

// secretsOwner uses a lineage id that no session has, so that no gateway can read these notes.
func secretsOwner(org string) *credentialsv1.Subject {
	return &credentialsv1.Subject{Organisation: org, LineageId: "webhook"}
}

func (s *Service) secret(ctx context.Context, org string, stored *approvalstore.Settings) ([]byte, error) {
	note, err := s.notes.GetNote(ctx, &gatewayv1.GetNoteRequest{Subject: secretsOwner(org), Key: stored.GetSecretNote()})
	return note.GetValue(), rpc.Wrap(err, "read the webhook's secret")
}

// renewSecret reads the secret, because a note expires if it is not read for long.
func (s *Service) renewSecret(ctx context.Context, org string) error {
	if last, ok := s.secretRenewals.Load(org); ok && time.Since(last.(time.Time)) < secretRenewalInterval {
		return nil
	}
	stored, err := s.store.ApprovalSettings(ctx, org)
	if err == nil && stored.GetSettings().GetWebhook() != nil {
		_, err = s.secret(ctx, org, stored)
	}
	if err == nil {
		s.secretRenewals.Store(org, time.Now())
	}
	return err
}
