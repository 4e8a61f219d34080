package control

import (
	"cmp"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/edge/internal/sandbox"
)

// An E2B secret is stored as an unbound secret of the organisation, with these labels.
const (
	nameLabel, versionLabel, createdLabel = "e2b.name", "e2b.version", "e2b.created"
	metadataLabel                         = "e2b.metadata."
)

var secretName = regexp.MustCompile(`^[\w.-]{1,128}$`)

type secretInfo struct {
	ID        string            `json:"secretID"`
	Name      string            `json:"name"`
	Version   int               `json:"currentVersion"`
	Metadata  map[string]string `json:"metadata"`
	CreatedAt string            `json:"createdAt"`
	UpdatedAt time.Time         `json:"updatedAt"`
}

type secretRequest struct {
	Name     string            `json:"name"`
	Value    string            `json:"value"`
	Metadata map[string]string `json:"metadata"`
}

func secretOf(secret *coppicev1.Secret) secretInfo {
	labels := secret.GetLabels()
	info := secretInfo{ID: secret.GetName(), Name: labels[nameLabel], Metadata: map[string]string{}, CreatedAt: labels[createdLabel], UpdatedAt: secret.GetUpdateTime().AsTime()}
	info.Version, _ = strconv.Atoi(labels[versionLabel])
	for label, value := range labels {
		if key, ok := strings.CutPrefix(label, metadataLabel); ok {
			info.Metadata[key] = value
		}
	}
	return info
}

func (s *server) secrets(r *http.Request) (found []secretInfo, _ error) {
	for secret, err := range s.api.ListSecrets(r.Context(), &coppicev1.ListSecretsRequest{PageSize: 1000}) {
		if err != nil {
			return nil, err
		}
		if info := secretOf(secret); info.ID == sandbox.SecretName(info.Name) && secret.GetScope() == nil {
			found = append(found, info)
		}
	}
	return found, nil
}

func (s *server) findSecret(r *http.Request, idOrName string) (secretInfo, error) {
	all, err := s.secrets(r)
	for _, info := range all {
		if info.ID == idOrName || info.ID == sandbox.SecretName(idOrName) {
			return info, nil
		}
	}
	return secretInfo{}, cmp.Or(err, status.Errorf(codes.NotFound, "there is no secret %.200q", idOrName))
}

// putSecret writes the next version of a secret.
func (s *server) putSecret(r *http.Request, info secretInfo, body secretRequest) (secretInfo, error) {
	labels := map[string]string{nameLabel: info.Name, versionLabel: strconv.Itoa(info.Version + 1), createdLabel: info.CreatedAt}
	if body.Metadata != nil {
		info.Metadata = body.Metadata
	}
	for key, value := range info.Metadata {
		labels[metadataLabel+key] = value
	}
	set, err := s.api.Secrets.SetSecret(r.Context(), &coppicev1.SetSecretRequest{
		Secret: &coppicev1.Secret{Name: sandbox.SecretName(info.Name), Unbound: true, Labels: labels}, Value: []byte(body.Value),
	})
	return secretOf(set.GetSecret()), err
}

func (s *server) createSecret(r *http.Request, body secretRequest) (response, error) {
	if !secretName.MatchString(body.Name) {
		return response{}, status.Error(codes.InvalidArgument, "a secret's name is up to 128 letters, digits, dots, hyphens and underscores")
	}
	if _, err := s.findSecret(r, body.Name); status.Code(err) != codes.NotFound {
		return response{}, cmp.Or(err, status.Errorf(codes.AlreadyExists, "there is a secret %q already: update it", body.Name))
	}
	info, err := s.putSecret(r, secretInfo{Name: strings.ToLower(body.Name), CreatedAt: time.Now().UTC().Format(time.RFC3339)}, body)
	return created(info), err
}

func (s *server) updateSecret(r *http.Request, body secretRequest) (response, error) {
	info, err := s.findSecret(r, r.PathValue("id"))
	if err == nil {
		info, err = s.putSecret(r, info, body)
	}
	return ok(info), err
}

func (s *server) getSecret(r *http.Request, _ noBody) (response, error) {
	info, err := s.findSecret(r, r.PathValue("id"))
	return ok(info), err
}

func (s *server) listSecrets(r *http.Request, _ noBody) (response, error) {
	all, err := s.secrets(r)
	if err != nil {
		return response{}, err
	}
	return page(r, all, true, func(info secretInfo) string { return info.Name })
}

func (s *server) deleteSecret(r *http.Request, _ noBody) (response, error) {
	info, err := s.findSecret(r, r.PathValue("id"))
	if err == nil {
		_, err = s.api.Secrets.DeleteSecret(r.Context(), &coppicev1.DeleteSecretRequest{Name: info.ID})
	}
	return noContent, err
}
