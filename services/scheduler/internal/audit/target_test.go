package audit

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/fieldmaskpb"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestATargetHoldsNothingSecret(t *testing.T) {
	describe := func(req proto.Message, commandLines bool) string {
		var words target
		words.addRequest(req.ProtoReflect(), 0, commandLines)
		return strings.Join(words, " ")
	}
	run := &coppicev1.RunProcessRequest{Command: &coppicev1.Command{Args: []string{"mysql", "-p secret"}, User: "root", Env: map[string]string{"name": "secret"}}}
	assert.Equal(t, `user=root command="mysql '-p secret'"`, describe(run, true))
	assert.Equal(t, "paths=ingress public_ports=80", describe(&coppicev1.UpdateSessionRequest{
		UpdateMask: &fieldmaskpb.FieldMask{Paths: []string{"ingress"}},
		Ingress:    &coppicev1.Ingress{PublicPorts: []uint32{80}}, Egress: &coppicev1.Egress{Secrets: []string{"UNCHANGED"}},
	}, false))
	for req, want := range map[proto.Message]string{
		run: "user=root program=mysql arguments=1",
		&coppicev1.SetWebhookRequest{Url: "https://me:secret@hooks.test/secret?secret"}:            "host=hooks.test",
		&coppicev1.SetSecretRequest{Secret: &coppicev1.Secret{Name: "K"}, Value: []byte("secret")}: "name=K",
		&coppicev1.TransitKey{Address: "https://me:secret@vault.test:8200"}:                        "host=vault.test:8200",
		&coppicev1.MarkCommandRequest{Command: "secret"}:                                           "",
		&coppicev1.CreateKeyRequest{Name: "a role=admin", Role: coppicev1.Role_ROLE_VIEWER}:        `name="a role=admin" role=viewer`,
	} {
		assert.Equal(t, want, describe(req, false))
	}
}
