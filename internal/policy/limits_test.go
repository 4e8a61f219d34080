package policy_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/policy"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestPolicySizeLimits(t *testing.T) {
	source := "package p\ndecision := {\"verdict\": \"allow\", \"rule\": input.text, \"reason\": input.text}\n"
	source += strings.Repeat("#", 256*units.KiB-len(source))
	_, err := policy.Compile(t.Context(), source+"#")
	assert.ErrorContains(t, err, fmt.Sprint("the limit is ", 256*units.KiB))
	compiled, err := policy.Compile(t.Context(), source)
	require.NoError(t, err)

	longest := strings.Repeat("x", units.KiB)
	for _, text := range []string{longest, longest + "x"} {
		decision := compiled.Decide(t.Context(), map[string]any{"text": text})
		assert.Equal(t, []string{longest, longest}, []string{decision.GetRule(), decision.GetReason()})
	}
}

func TestHeaderRulesSizeLimit(t *testing.T) {
	part := &coppicev1.HeaderPart_Text{Text: strings.Repeat("x", 64*units.KiB)}
	egress := &coppicev1.Egress{Headers: []*coppicev1.HeaderRule{{Host: "api.test", Name: "X", Value: []*coppicev1.HeaderPart{{Part: part}}}}}
	part.Text = part.Text[proto.Size(egress)-64*units.KiB:]
	assert.NoError(t, policy.CheckHeaders(egress))
	part.Text += "x"
	assert.ErrorContains(t, policy.CheckHeaders(egress), "over 64 KiB")
}
