package lifecycle

import (
	"bytes"
	"context"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// maxDrivers is how many keys a session remembers. The first and the latest stay.
const maxDrivers = 256

type driverKey struct{}

// WithDriver names the key that drives the sessions that are made with a context.
func WithDriver(ctx context.Context, keyID string) context.Context {
	return context.WithValue(ctx, driverKey{}, keyID)
}

// withDriver adds the context's key to some.
func withDriver(ctx context.Context, drivers []string) []string {
	key, _ := ctx.Value(driverKey{}).(string)
	if key == "" || slices.Contains(drivers, key) {
		return drivers
	}
	if drivers = append(slices.Clone(drivers), key); len(drivers) > maxDrivers {
		return slices.Delete(drivers, 1, 2)
	}
	return drivers
}

// Drive notes that the context's key works in a session, and so must not approve for it.
func (m *Manager) Drive(ctx context.Context, session *store.Session) error {
	if was := session.Record.GetDrivers(); slices.Equal(was, withDriver(ctx, was)) {
		return nil
	}
	_, err := m.edit(ctx, session.GetOrganisation(), session.GetId(), func(_ *store.Txn, session *store.Session) error {
		session.Record.Drivers = withDriver(ctx, session.Record.GetDrivers())
		return nil
	})
	return err
}

// IsRepeat reports whether this very request has been carried out before.
func (m *Manager) IsRepeat(ctx context.Context, org string, message proto.Message) bool {
	repeatable, ok := message.(interface {
		proto.Message
		GetRequestId() string
	})
	if !ok || repeatable.GetRequestId() == "" {
		return false
	}
	req := newRequest(org, repeatable)
	receipt, _ := m.store.Receipt(ctx, org, req.receiptID)
	return receipt != nil && bytes.Equal(receipt.GetFingerprint(), req.fingerprint)
}
