// Package vmmtest is a fake of Firecracker's API. It refuses what the API description of v1.15
// forbids: unknown and missing fields, values of the wrong type, and calls out of order.
package vmmtest

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"path"
	"sync"
	"testing"

	"github.com/coppice/coppice/plugins/isolation/firecracker/vmm"
)

// Server is one fake Firecracker.
type Server struct {
	// Client is connected to the server.
	*vmm.Client
	// OnSave, if set, does the work of a snapshot of the kind Full or Diff.
	OnSave func(kind string) error

	mu     sync.Mutex
	state  vmm.State
	bodies map[string]map[string]any
}

// New starts a server that ends with the test.
func New(t *testing.T) *Server {
	s := &Server{state: vmm.NotStarted, bodies: map[string]map[string]any{}}
	listening := httptest.NewServer(http.HandlerFunc(s.serve))
	t.Cleanup(listening.Close)
	s.Client = vmm.New(func(ctx context.Context) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", listening.Listener.Addr().String())
	})
	return s
}

// Body returns the body of the last accepted call of a kind, such as "PUT /vsock".
func (s *Server) Body(call string) map[string]any {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.bodies[call]
}

func (s *Server) serve(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	w.Header().Set("Content-Type", "application/json")
	if r.Method == http.MethodGet && r.URL.Path == "/" {
		_ = json.NewEncoder(w).Encode(map[string]any{"app_name": "Firecracker", "id": "test", "state": s.state, "vmm_version": "1.15.1"})
	} else if err := s.accept(r); err != nil {
		w.WriteHeader(http.StatusBadRequest)
		_ = json.NewEncoder(w).Encode(map[string]string{"fault_message": err.Error()})
	} else {
		w.WriteHeader(http.StatusNoContent)
	}
}

func (s *Server) accept(r *http.Request) error {
	var body map[string]any
	// Firecracker reads no chunked body.
	if err := json.NewDecoder(io.LimitReader(r.Body, r.ContentLength)).Decode(&body); err != nil {
		return err
	}
	call := r.Method + " " + r.URL.Path
	dir, id := path.Split(call)
	if field, named := idFields[dir]; named {
		if call = dir; body[field] != id {
			return errors.New("the ids in the path and the body differ")
		}
	}
	check, known := calls[call]
	if !known {
		return fmt.Errorf("there is no call %s", call)
	}
	if err := check(body); err != nil {
		return err
	}
	if err := s.step(call, body); err != nil {
		return err
	}
	s.bodies[call] = body
	return nil
}

func (s *Server) step(call string, body map[string]any) error {
	if afterStart := call == "PATCH /vm" || call == "PATCH /drives/" || call == "PUT /snapshot/create"; afterStart == (s.state == vmm.NotStarted) {
		return fmt.Errorf("%s is not allowed in the state %q", call, s.state)
	}
	switch call {
	case "PUT /actions":
		if s.bodies["PUT /boot-source"] == nil {
			return errors.New("there is no kernel to boot")
		}
		s.state = vmm.Running
	case "PUT /snapshot/load":
		if len(s.bodies) > 0 {
			return errors.New("a machine that is configured cannot load a snapshot")
		}
		s.state = vmm.Paused
		if body["resume_vm"] == true {
			s.state = vmm.Running
		}
	case "PATCH /vm":
		s.state = map[any]vmm.State{"Paused": vmm.Paused, "Resumed": vmm.Running}[body["state"]]
	case "PUT /snapshot/create":
		if s.state != vmm.Paused {
			return errors.New("the machine is not paused")
		}
		if kind, _ := body["snapshot_type"].(string); s.OnSave != nil {
			return s.OnSave(kind)
		}
	}
	return nil
}
