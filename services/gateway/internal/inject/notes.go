package inject

import (
	"context"
	"encoding/json"
	"log/slog"
	"net/http"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
)

const noteVersion = 1

// notes reads and writes a lineage's notes, which the scheduler stores. Its errors are refusals.
type notes struct {
	ctx     context.Context // Not a request's context: a login must be saved even if the guest disconnects.
	client  gatewayv1.NoteServiceClient
	subject *credentialsv1.Subject
}

type note struct {
	Version int `json:"version"`
	Content any `json:"content"`
}

func (n notes) get(key string, content any) (found bool, err error) {
	ctx, cancel := context.WithTimeout(n.ctx, serviceTimeout)
	defer cancel()
	response, err := n.client.GetNote(ctx, &gatewayv1.GetNoteRequest{Subject: n.subject, Key: key}, grpc.WaitForReady(true))
	if status.Code(err) == codes.NotFound {
		return false, nil
	}
	if err != nil {
		return false, n.failure(err)
	}
	stored := note{Content: content}
	if err := json.Unmarshal(response.GetValue(), &stored); err != nil || stored.Version != noteVersion {
		return false, refuse(http.StatusServiceUnavailable, "login-unreadable",
			"this session's logins were saved by a newer gateway; the operator must upgrade this one")
	}
	return true, nil
}

func (n notes) put(key string, content any) error {
	value, err := json.Marshal(note{noteVersion, content})
	if err == nil {
		ctx, cancel := context.WithTimeout(n.ctx, serviceTimeout)
		defer cancel()
		_, err = n.client.PutNote(ctx, &gatewayv1.PutNoteRequest{Subject: n.subject, Key: key, Value: value}, grpc.WaitForReady(true))
	}
	if err != nil {
		return n.failure(err)
	}
	return nil
}

func (n notes) failure(err error) *Refusal {
	slog.Warn("could not read or write a session's login cookies", "session", n.subject.GetSessionId(), "error", err)
	if code := status.Code(err); code == codes.ResourceExhausted || code == codes.InvalidArgument {
		return refuse(http.StatusBadGateway, "cookies-too-large", "the login's cookies can't be held: %s", status.Convert(err).Message())
	}
	return unavailable()
}
