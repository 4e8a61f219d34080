package policy

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const maxHeaderRuleBytes = 64 << 10

// IsReservedHeader reports whether a header controls routing or framing, or is hop-by-hop.
func IsReservedHeader(name string) bool {
	return slices.Contains([]string{
		"accept-encoding", "connection", "content-encoding", "content-length", "expect", "host", "keep-alive",
		"proxy-authorization", "proxy-connection", "range", "te", "trailer", "transfer-encoding", "upgrade",
	}, strings.ToLower(name))
}

// CheckHeaders returns an INVALID_ARGUMENT error for the first invalid header rule.
func CheckHeaders(egress *coppicev1.Egress) error {
	if proto.Size(&coppicev1.Egress{Headers: egress.GetHeaders()}) > maxHeaderRuleBytes {
		return status.Error(codes.InvalidArgument, "the header rules are over 64 KiB")
	}
	for _, rule := range egress.GetHeaders() {
		if err := checkHeader(rule, egress.GetSecrets()); err != nil {
			return status.Errorf(codes.InvalidArgument, "cannot set a header for %q: %v", rule.GetHost(), err)
		}
	}
	return nil
}

func checkHeader(rule *coppicev1.HeaderRule, secrets []string) error {
	name, wild := strings.CutPrefix(rule.GetHost(), "*.")
	switch {
	case !IsDNSName(name) || (wild && !strings.Contains(CanonicalHost(name), ".")):
		return errors.New("the host must be a name, or *.example.com for those under it")
	case !httpguts.ValidHeaderFieldName(rule.GetName()):
		return errors.New("a header is given by its name alone, such as Authorization")
	case IsReservedHeader(rule.GetName()):
		return fmt.Errorf("%s is reserved for the gateway", rule.GetName())
	}
	for _, part := range rule.GetValue() {
		if !httpguts.ValidHeaderFieldValue(part.GetText()) {
			return fmt.Errorf("the value of %s has a line break or a control character", rule.GetName())
		}
		if secret := part.GetSecret(); secret != "" && !slices.Contains(secrets, secret) {
			return fmt.Errorf("the secret %.80q is not among the session's secrets", secret)
		}
	}
	return nil
}
