package audit

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func verifyCommand() *cobra.Command {
	var out output.Format
	request := &coppicev1.VerifyAuditLogRequest{}
	cmd := &cobra.Command{
		Use: "verify", Short: "Check that the audit log is as it was written, and print its head", Args: command.Args(0, 0),
		Long: "Check that the audit log is as it was written, and print its head.\n\n" +
			"Keep the head somewhere else, and pass it to the next check with --head:\n" +
			"only that shows a log that was set back as a whole.",
	}
	cmd.RunE = command.Connected(func(ctx context.Context, c *client.Client, _ []string) error {
		if request.EarlierHead = strings.TrimSpace(request.GetEarlierHead()); request.GetEarlierHead() == "" && cmd.Flags().Changed("head") {
			return errors.New("--head is empty: pass what an earlier check printed")
		}
		waiting := output.StartProgress("checking")
		result, err := c.Audit.VerifyAuditLog(ctx, request)
		waiting.Stop()
		if err == nil {
			err = out.ShowChange(result)
		}
		if err != nil {
			return err
		}
		reportGaps(result)
		if problems := result.GetProblems(); len(problems) > 0 {
			return fmt.Errorf("the audit log is not as it was written:\n%s", strings.Join(problems, "\n"))
		}
		fmt.Fprintf(os.Stderr, "The log is intact. Records: %d. Segments in the archive: %d.\n", result.GetRecords(), result.GetSegments())
		if out.JSON || result.GetHead() == "" {
			return nil
		}
		return output.PrintLine(result.GetHead())
	})
	cmd.Flags().StringVar(&request.EarlierHead, "head", "", "the `head` of an earlier check, which the log must still hold")
	return out.AddFlags(cmd)
}

func reportGaps(result *coppicev1.VerifyAuditLogResponse) {
	if earlier := result.GetGaps() - uint64(len(result.GetLatestGaps())); earlier > 0 {
		output.Warn("%d earlier gaps are not shown: see `coppice audit --action gap`", earlier)
	}
	for _, gap := range result.GetLatestGaps() {
		size := ""
		if gap.GetLostRecords() > 0 {
			size = fmt.Sprintf(" of %d records", gap.GetLostRecords())
		}
		output.Warn("a gap%s: %s", size, gap.GetError())
	}
}
