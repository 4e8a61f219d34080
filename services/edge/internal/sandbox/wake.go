package sandbox

import (
	"context"

	"github.com/coppice/coppice/internal/apikey"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// ReceiveFrom is Receive, with the edge's own key in own, for traffic that carries the key in
// caller. A key that can only read the session leaves it asleep, with its timeout as it is.
func (s *Sandbox) ReceiveFrom(own, caller context.Context) error {
	if s.Settings != nil && s.Settings.AutoResume && s.Paused() && KeyID(caller) != "" {
		who, err := s.all.Client.Keys.GetCaller(caller, &coppicev1.GetCallerRequest{})
		if err != nil || !apikey.CanModifySession(who.GetCaller(), s.GetUser()) {
			return err
		}
	}
	return s.Receive(own)
}
