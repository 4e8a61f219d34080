package stack

import (
	"context"
	"fmt"

	"github.com/docker/go-units"
	"github.com/spf13/cobra"

	"github.com/coppice/coppice/cmd/coppice/internal/stack/host"
)

func volumeCommand() *cobra.Command {
	grow := &cobra.Command{
		Use: "grow SIZE", Short: "Make this host's data volume larger while sessions run", Args: cobra.ExactArgs(1), Example: "  sudo coppice volume grow 200GiB",
	}
	return parentCommand("volume", "Manage the volume that holds disks and local snapshots",
		stackCommand(grow, func(ctx context.Context, s *stack) error { return s.growVolume(ctx, grow.Flags().Arg(0)) }))
}

func (s *stack) growVolume(ctx context.Context, text string) error {
	var size volumeSize
	if err := size.Set(text); err != nil {
		return err
	}
	if _, err := host.Root(); err != nil {
		return err
	}
	if !s.volume().Exists() {
		return fmt.Errorf("there is no volume in %s: `coppice up --volume-size` makes one", s.dataDir)
	}
	release, err := s.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer release()
	if err := s.volume().Grow(int64(size)); err != nil {
		return err
	}
	s.say("The volume holds %s.", units.BytesSize(float64(size)))
	return nil
}
