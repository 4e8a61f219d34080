package sandbox

import (
	"context"

	"github.com/coppice/coppice/internal/apikey"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// WakeForCaller wakes the sandbox for traffic that carries the key in caller, using the edge's own
// key from edgeCtx. A key that may only read the session does not wake it or change its timeout.
func (s *Sandbox) WakeForCaller(edgeCtx, caller context.Context) error {
	if s.Settings != nil && s.Settings.AutoResume && s.Paused() && KeyID(caller) != "" {
		who, err := s.all.Client.Keys.GetCaller(caller, &coppicev1.GetCallerRequest{})
		if err != nil || !apikey.CanModifySession(who.GetCaller(), s.GetUser()) {
			return err
		}
	}
	return s.wakeForTraffic(edgeCtx)
}
