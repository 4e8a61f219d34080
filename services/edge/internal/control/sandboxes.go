package control

import (
	"cmp"
	"context"
	"encoding/json"
	"net/http"

	"github.com/docker/go-units"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/reason"
	"github.com/coppice/coppice/internal/templatename"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/edge/internal/reply"
	"github.com/coppice/coppice/services/edge/internal/sandbox"
)

// lifetime holds the fields that most requests share.
type lifetime struct {
	Timeout *int64 `json:"timeout"`
	Memory  *bool  `json:"memory"`
}

func (l lifetime) seconds() (int64, error) {
	seconds := *cmp.Or(l.Timeout, new(int64(sandbox.DefaultTimeout)))
	return seconds, sandbox.CheckTimeout(seconds)
}

func trueByDefault(flag *bool) bool { return flag == nil || *flag }

type createRequest struct {
	lifetime
	TemplateID      string            `json:"templateID"`
	CPUCount        uint32            `json:"cpuCount"`
	MemoryMB        uint32            `json:"memoryMB"`
	Metadata        map[string]string `json:"metadata"`
	EnvVars         map[string]string `json:"envVars"`
	Internet        *bool             `json:"allow_internet_access"`
	Network         sandbox.Network   `json:"network"`
	AutoPause       bool              `json:"autoPause"`
	AutoPauseMemory *bool             `json:"autoPauseMemory"`
	AutoResume      struct {
		Enabled bool `json:"enabled"`
	} `json:"autoResume"`
	VolumeMounts []json.RawMessage `json:"volumeMounts"`
	IAM          struct {
		Tokens map[string]json.RawMessage `json:"tokens"`
	} `json:"iam"`
}

// access holds what an SDK needs to reach a sandbox.
type access struct {
	SandboxID    string `json:"sandboxID"`
	TemplateID   string `json:"templateID"`
	ClientID     string `json:"clientID"`
	EnvdVersion  string `json:"envdVersion"`
	Domain       string `json:"domain"`
	AccessToken  string `json:"envdAccessToken,omitempty"`
	TrafficToken string `json:"trafficAccessToken,omitempty"`
}

func (s *server) accessTo(r *http.Request, sb *sandbox.Sandbox) access {
	token := func(purpose sandbox.Purpose) string {
		return s.sandboxes.Token(purpose, sb.GetId(), sandbox.KeyID(r.Context()))
	}
	return access{
		SandboxID: sb.GetId(), TemplateID: sb.Settings.Template, ClientID: "coppice", EnvdVersion: sandbox.EnvdVersion,
		Domain: s.sandboxes.Domain, AccessToken: token(sandbox.Access), TrafficToken: token(sandbox.Traffic),
	}
}

func (s *server) create(r *http.Request, body createRequest) (response, error) {
	seconds, err := body.seconds()
	switch {
	case err != nil:
		return response{}, err
	case len(body.VolumeMounts) > 0:
		return response{}, errNoVolumes
	case len(body.IAM.Tokens) > 0:
		return response{}, status.Error(codes.Unimplemented, "Coppice has no identity tokens: use a secret")
	case body.AutoResume.Enabled && !trueByDefault(body.AutoPauseMemory):
		return response{}, status.Error(codes.InvalidArgument, "autoResume needs a pause that keeps the memory")
	}
	settings := sandbox.Settings{
		Template: cmp.Or(body.TemplateID, templatename.Base), Timeout: seconds, Internet: body.Internet, Network: body.Network,
		AutoPause: body.AutoPause, AutoResume: body.AutoResume.Enabled, DiskOnlyAtTimeout: !trueByDefault(body.AutoPauseMemory),
	}
	request := &coppicev1.CreateSessionRequest{
		Template: sandbox.TemplateName(settings.Template), Labels: body.Metadata, Env: body.EnvVars,
		Size: &coppicev1.Size{Cpus: body.CPUCount, MemoryBytes: uint64(body.MemoryMB) * units.MiB},
	}
	sb, err := s.sandboxes.Create(r.Context(), request, settings)
	if reason.NoTemplate.Explains(err) {
		var found tagInfo
		if found, err = s.findTemplate(r, request.GetTemplate()); err == nil {
			request.Template = found.digest
			sb, err = s.sandboxes.Create(r.Context(), request, settings)
		} else if settings.Template == "code-interpreter-v1" {
			err = status.Error(codes.NotFound, "template 'code-interpreter-v1' not found: run `sudo coppice template build code-interpreter-v1`")
		}
	}
	if err != nil {
		return response{}, explainCapacity(err)
	}
	return created(s.accessTo(r, sb)), nil
}

// explainCapacity tells clients whether to wait for room, which they do on E2B's words for that.
func explainCapacity(err error) error {
	switch message := status.Convert(err).Message(); {
	case status.Code(err) != codes.ResourceExhausted:
		return err
	case reason.TooLarge.Explains(err):
		return status.Error(codes.InvalidArgument, message)
	default:
		return status.Error(codes.ResourceExhausted, "you have reached the maximum number of concurrent sandboxes, or of requests for them: "+message)
	}
}

func (s *server) connect(r *http.Request, sb *sandbox.Sandbox, body lifetime) (response, error) {
	result := ok(s.accessTo(r, sb))
	if sb.Paused() {
		result.status = http.StatusCreated
	}
	seconds, err := body.seconds()
	if err == nil {
		err = sb.Connect(r.Context(), seconds, trueByDefault(body.Memory))
	}
	return result, explainCapacity(err)
}

func (s *server) kill(r *http.Request, sb *sandbox.Sandbox, _ noBody) (response, error) {
	_, err := s.api.Sessions.DeleteSession(r.Context(), &coppicev1.DeleteSessionRequest{Session: sb.GetId()})
	return noContent, err
}

func (*server) setTimeout(r *http.Request, sb *sandbox.Sandbox, body lifetime) (response, error) {
	seconds, err := body.seconds()
	if err == nil {
		err = sb.SetTimeout(r.Context(), seconds)
	}
	return noContent, err
}

func (*server) pause(r *http.Request, sb *sandbox.Sandbox, body lifetime) (response, error) {
	return noContent, sb.Pause(r.Context(), trueByDefault(body.Memory))
}

func requireRunning(sb *sandbox.Sandbox) error {
	if sb.Paused() {
		return status.Errorf(codes.FailedPrecondition, "sandbox %s is paused: connect to it first", sb.GetId())
	}
	return nil
}

type forkRequest struct {
	lifetime
	Count *uint32 `json:"count"`
}

type forkResult struct {
	Sandbox *access        `json:"sandbox,omitempty"`
	Error   *reply.Problem `json:"error,omitempty"`
}

func (s *server) fork(r *http.Request, sb *sandbox.Sandbox, body forkRequest) (response, error) {
	seconds, err := body.seconds()
	if err := cmp.Or(err, requireRunning(sb)); err != nil {
		return response{}, err
	}
	count := *cmp.Or(body.Count, new(uint32(1)))
	if count == 0 {
		return response{}, status.Error(codes.InvalidArgument, "count is at least 1")
	}
	// The forks must get their timeouts even if the caller has disconnected.
	ctx := context.WithoutCancel(r.Context())
	forked, err := s.api.Sessions.ForkSession(ctx, &coppicev1.ForkSessionRequest{Session: sb.GetId(), Count: count, DeleteTime: sandbox.ProvisionalDeadline()})
	var results []forkResult
	for _, session := range forked.GetSessions() {
		if child, err := s.sandboxes.StartTimeout(ctx, session, seconds); err != nil {
			results = append(results, forkResult{Error: new(reply.Of(err))})
		} else {
			results = append(results, forkResult{Sandbox: new(s.accessTo(r, child))})
		}
	}
	return created(results), explainCapacity(err)
}

type networkRequest struct {
	sandbox.Network
	Internet *bool `json:"allow_internet_access"`
}

func (*server) setNetwork(r *http.Request, sb *sandbox.Sandbox, body networkRequest) (response, error) {
	return noContent, sb.SetNetwork(r.Context(), body.Network, body.Internet)
}
