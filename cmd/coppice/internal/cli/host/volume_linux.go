package host

import (
	"context"
	"fmt"
	"strconv"

	"github.com/docker/go-units"
	"github.com/spf13/cobra"

	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/cmd/coppice/internal/stack/volume"
)

func volumeCommand() *cobra.Command {
	grow := &cobra.Command{
		Use: "grow SIZE", Short: "Make this host's data volume larger while sessions run", Args: cobra.ExactArgs(1), Example: "  sudo coppice volume grow 200GiB",
	}
	return parentCommand("volume", "Manage the volume that holds disks and local snapshots",
		stackCommand(grow, func(ctx context.Context, s *stack.Stack) error { return growVolume(ctx, s, grow.Flags().Arg(0)) }))
}

func growVolume(ctx context.Context, s *stack.Stack, text string) error {
	var size volumeSize
	if err := size.Set(text); err != nil {
		return err
	}
	if err := stack.RequireRoot(); err != nil {
		return err
	}
	if !s.Volume().Exists() {
		return fmt.Errorf("there is no volume in %s: `coppice up --volume-size` makes one", s.DataDir)
	}
	release, err := s.Lock(ctx)
	if err != nil {
		return err
	}
	defer release()
	if err := s.Volume().Grow(int64(size)); err != nil {
		return err
	}
	s.Logf("The volume holds %s.", units.BytesSize(float64(size)))
	return nil
}

// volumeSize is a flag whose value is a number of bytes.
type volumeSize int64

func (*volumeSize) Type() string     { return "size" }
func (v *volumeSize) String() string { return strconv.FormatInt(int64(*v), 10) }

func (v *volumeSize) Set(text string) error {
	size, err := units.RAMInBytes(text)
	if err != nil || size < volume.MinSize {
		return fmt.Errorf("use a size of at least %s, such as 100GiB", units.BytesSize(volume.MinSize))
	}
	*v = volumeSize(size)
	return nil
}
