//go:build long

package agents

import "testing"

func TestMCPAndE2BDoNotWaitForEverForAPausedSession(t *testing.T) {
	requirePassed(t, newRig(t).python("testdata/waiting.py"))
}
