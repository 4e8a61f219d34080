package cli

import (
	"context"
	"errors"
	"sync"

	"github.com/spf13/pflag"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// announceLosses has the user told, once, of each loss that a call made with the context finds.
func announceLosses(ctx context.Context) context.Context {
	var told sync.Map
	return client.OnLoss(ctx, func(loss *coppicev1.Loss) {
		if _, before := told.LoadOrStore(loss.GetMessage(), true); !before {
			interject(loss.GetMessage())
		}
	})
}

func addCrashFlag(flags *pflag.FlagSet, policy *coppicev1.CrashPolicy) {
	flags.Func("on-crash", "`what` a crash keeps: disk (the default) keeps every file, and checkpoint keeps processes and takes files back", func(text string) error {
		for _, known := range []coppicev1.CrashPolicy{coppicev1.CrashPolicy_CRASH_POLICY_DISK, coppicev1.CrashPolicy_CRASH_POLICY_CHECKPOINT} {
			if text == word(known) {
				*policy = known
				return nil
			}
		}
		return errors.New("write disk or checkpoint")
	})
}
