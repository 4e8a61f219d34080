package server

import (
	"context"

	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
)

// OpenConnection opens a stream to a port.
func (s *Server) OpenConnection(_ context.Context, request *guestv1.OpenConnectionRequest) (*guestv1.OpenConnectionResponse, error) {
	return &guestv1.OpenConnectionResponse{}, s.connections.Dial(request.GetId(), uint16(request.GetPort()))
}
