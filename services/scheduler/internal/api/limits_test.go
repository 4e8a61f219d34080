package api

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"buf.build/go/protovalidate"
	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/fieldmaskpb"

	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/templatename"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

func letters(n int) string { return strings.Repeat("a", n) }

// characters returns n characters of two bytes each.
func characters(n int) string { return strings.Repeat("é", n) }

func times[Item any](n int, item Item) []Item { return slices.Repeat([]Item{item}, n) }

func seconds(n int) *durationpb.Duration { return durationpb.New(time.Duration(n) * time.Second) }

func pairs(n int) map[string]string {
	all := map[string]string{}
	for i := range n {
		all[fmt.Sprint("k", i)] = ""
	}
	return all
}

type requestLimit struct {
	field string
	limit int
	with  func(n int) proto.Message
}

// mapLimits returns the limits on labels or annotations, for each request that sets them.
func mapLimits(field string, count, value int, fill func(int) string, builders ...func(map[string]string) proto.Message) (limits []requestLimit) {
	for _, build := range builders {
		limits = append(limits,
			requestLimit{field, count, func(n int) proto.Message { return build(pairs(n)) }},
			requestLimit{field, 128, func(n int) proto.Message { return build(map[string]string{characters(n): ""}) }},
			requestLimit{field, value, func(n int) proto.Message { return build(map[string]string{"k": fill(n)}) }})
	}
	return limits
}

func TestTheLimitsOfRequests(t *testing.T) {
	const day = 24 * 3600
	mask, connection := &fieldmaskpb.FieldMask{}, &v1.Connection{SessionId: "s", Id: ids.Connection.New(), Epoch: 1}
	for _, c := range slices.Concat(
		mapLimits("labels", 64, 1024, characters,
			func(m map[string]string) proto.Message { return &v1.CreateSessionRequest{Labels: m} },
			func(m map[string]string) proto.Message {
				return &v1.UpdateSessionRequest{Session: "s", UpdateMask: mask, Labels: m}
			},
			func(m map[string]string) proto.Message { return &v1.TemplateSpec{Name: "t", Labels: m} }),
		mapLimits("annotations", 8, 64*units.KiB, letters,
			func(m map[string]string) proto.Message { return &v1.CreateSessionRequest{Annotations: m} },
			func(m map[string]string) proto.Message {
				return &v1.UpdateSessionRequest{Session: "s", UpdateMask: mask, Annotations: m}
			}),
		[]requestLimit{
			{"name", 63, func(n int) proto.Message { return &v1.CreateSessionRequest{Name: letters(n)} }},
			{"name", 63, func(n int) proto.Message { return &v1.CreateSnapshotRequest{Session: "s", Name: letters(n)} }},
			{"name", 63, func(n int) proto.Message { return &v1.CreateOrganisationRequest{Name: letters(n)} }},
			{"name", 63, func(n int) proto.Message { return &v1.SetProjectRequest{Name: letters(n)} }},
			{"name", 63, func(n int) proto.Message { return &v1.SetPolicyRequest{Name: letters(n)} }},
			{"name", 64, func(n int) proto.Message { return &v1.Secret{Name: letters(n)} }},
			{"name", 128, func(n int) proto.Message { return &v1.SetUserRequest{Name: letters(n)} }},
			{"name", 128, func(n int) proto.Message { return &v1.CreateKeyRequest{Name: characters(n)} }},

			{"path", 4096, func(n int) proto.Message { return &v1.Location{Path: letters(n)} }},
			{"data", units.MiB, func(n int) proto.Message { return &v1.WriteFileRequest{Data: make([]byte, n)} }},
			{"data", units.MiB, func(n int) proto.Message { return &v1.ImportTemplateRequest{Data: make([]byte, n)} }},
			{"data", units.MiB, func(n int) proto.Message {
				return &v1.WriteInputRequest{Session: "s", ProcessId: "p", Data: make([]byte, n)}
			}},
			{"data", units.MiB, func(n int) proto.Message {
				return &v1.WriteConnectionRequest{Connection: connection, Data: make([]byte, n)}
			}},

			{"env", 512, func(n int) proto.Message { return &v1.CreateSessionRequest{Env: pairs(n)} }},
			{"env", 512, func(n int) proto.Message { return &v1.TemplateDefaults{Env: pairs(n)} }},
			{"count", 100, func(n int) proto.Message { return &v1.ForkSessionRequest{Session: "s", Count: uint32(n)} }},
			{"public_ports", 64, func(n int) proto.Message { return &v1.Ingress{PublicPorts: times(n, uint32(80))} }},

			{"start_args", 256, func(n int) proto.Message { return &v1.TemplateDefaults{StartArgs: times(n, "a")} }},
			{"ready_args", 256, func(n int) proto.Message { return &v1.TemplateDefaults{ReadyArgs: times(n, "a")} }},
			{"start_args", 16 * units.KiB, func(n int) proto.Message { return &v1.TemplateDefaults{StartArgs: times(1, letters(n))} }},
			{"ready_args", 16 * units.KiB, func(n int) proto.Message { return &v1.TemplateDefaults{ReadyArgs: times(1, letters(n))} }},
			{"ready_timeout", 30 * 60, func(n int) proto.Message { return &v1.TemplateDefaults{ReadyTimeout: seconds(n)} }},

			{"allow", 1000, func(n int) proto.Message { return &v1.Egress{Allow: times(n, &v1.HostRule{Host: "h"})} }},
			{"ports", 64, func(n int) proto.Message { return &v1.HostRule{Host: "h", Ports: times(n, uint32(80))} }},
			{"methods", 16, func(n int) proto.Message { return &v1.HostRule{Host: "h", Methods: times(n, "GET")} }},
			{"headers", 100, func(n int) proto.Message { return &v1.Egress{Headers: times(n, &v1.HeaderRule{})} }},
			{"secrets", 100, func(n int) proto.Message { return &v1.Egress{Secrets: times(n, "S")} }},

			{"source", 256 * units.KiB, func(n int) proto.Message { return &v1.SetPolicyRequest{Name: "p", Source: letters(n)} }},
			{"timeout", day, func(n int) proto.Message { return &v1.SetApprovalTimeoutRequest{Timeout: seconds(n)} }},
			{"reason", 512, func(n int) proto.Message { return &v1.ApproveRequest{Id: "a", Reason: letters(n)} }},
			{"reason", 512, func(n int) proto.Message { return &v1.DenyRequest{Id: "a", Reason: letters(n)} }},

			{"value", 16 * units.KiB, func(n int) proto.Message {
				return &v1.SetSecretRequest{Secret: &v1.Secret{Name: "S"}, Value: make([]byte, n)}
			}},
			{"bindings", 64, func(n int) proto.Message { return &v1.Secret{Name: "S", Bindings: times(n, &v1.Binding{Host: "h"})} }},
			{"methods", 16, func(n int) proto.Message { return &v1.Binding{Host: "h", Methods: times(n, "GET")} }},
			{"paths", 64, func(n int) proto.Message { return &v1.Binding{Host: "h", Paths: times(n, "/")} }},

			{"ttl", 3660 * day, func(n int) proto.Message { return &v1.CreateKeyRequest{Name: "k", Ttl: seconds(n)} }},
			{"ttl", day, func(n int) proto.Message { return &v1.CreateSessionTokenRequest{Session: "s", Ttl: seconds(n)} }},
			{"ttl", 365 * day, func(n int) proto.Message { return &v1.CreateJoinTokenRequest{Ttl: seconds(n)} }},
		},
	) {
		name := fmt.Sprintf("%T: %s of %d", c.with(1), c.field, c.limit)
		assert.NoError(t, validate(c.with(c.limit)), name)
		err := validate(c.with(c.limit + 1))
		assert.Equal(t, codes.InvalidArgument, status.Code(err), name)
		assert.ErrorContains(t, err, c.field, name)
	}
}

func TestThePeriodsThatMustLastASecond(t *testing.T) {
	for field, with := range map[string]func(*durationpb.Duration) proto.Message{
		"timeout": func(d *durationpb.Duration) proto.Message { return &v1.SetApprovalTimeoutRequest{Timeout: d} },
		"period":  func(d *durationpb.Duration) proto.Message { return &v1.RateLimit{Uses: 1, Period: d} },
	} {
		assert.NoError(t, validate(with(seconds(1))))
		assert.ErrorContains(t, validate(with(durationpb.New(time.Second-1))), field)
	}
}

func TestEveryRequestIDHasItsLimit(t *testing.T) {
	found := 0
	protoregistry.GlobalTypes.RangeMessages(func(kind protoreflect.MessageType) bool {
		name, field := kind.Descriptor().FullName(), kind.Descriptor().Fields().ByName("request_id")
		if field == nil || name.Parent() != "coppice.v1" || name.Name() == "AuditRecord" {
			return true
		}
		refuses := func(size int) bool {
			request := kind.New()
			request.Set(field, protoreflect.ValueOfString(characters(size)))
			var invalid *protovalidate.ValidationError
			return errors.As(protovalidate.Validate(request.Interface()), &invalid) && strings.Contains(invalid.Error(), "request_id")
		}
		found++
		assert.False(t, refuses(128), name)
		assert.True(t, refuses(129), name)
		return true
	})
	assert.Greater(t, found, 30)
}

func TestTheLimitOfATemplatesName(t *testing.T) {
	assert.NoError(t, templatename.Check(letters(128)+":"+letters(128)))
	assert.ErrorContains(t, templatename.Check(letters(129)), "up to 128")
	assert.ErrorContains(t, templatename.Check("a:"+letters(129)), "up to 128")
}

func TestTheLimitOfAPage(t *testing.T) {
	for asked, given := range map[uint32]int{0: 100, 999: 999, 1000: 1000, 1001: 1000} {
		page, next := pageOf(&v1.ListUsersRequest{PageSize: asked}, times(1001, "a"), strings.Clone)
		assert.Len(t, page, given)
		assert.NotEmpty(t, next)
	}
}
