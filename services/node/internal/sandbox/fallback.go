package sandbox

import (
	"context"
	"errors"
	"log/slog"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/volume"
)

// memoryError says that the driver could not save a sandbox's memory, though its disk can be saved.
type memoryError struct {
	cause *status.Status
	// unfrozen says that the driver could not even freeze the sandbox.
	unfrozen bool
}

// asMemoryError marks a driver's failure, unless it concerns the disk or only the call.
func asMemoryError(err error, unfrozen bool) error {
	switch status.Code(err) {
	case codes.FailedPrecondition, codes.ResourceExhausted, codes.Internal, codes.Unknown:
		return memoryError{status.Convert(err), unfrozen}
	default:
		return err
	}
}

func (e memoryError) Error() string { return e.GRPCStatus().Message() }

func (e memoryError) GRPCStatus() *status.Status {
	return status.New(e.cause.Code(), e.cause.Message()+"; a suspend or a fork with --disk-only keeps the files without the processes")
}

// CaptureWhatItCan is a full Capture that takes the disk alone if the memory cannot be
// saved. It then says why.
func (s *Sandbox) CaptureWhatItCan(caller context.Context, target volume.Image) (_ *nodev1.SnapshotInfo, problem string, _ error) {
	var failure memoryError
	// Processes are not given up for a failure that passes.
	for range 2 {
		if info, err := s.Capture(caller, target, true); !errors.As(err, &failure) {
			return info, "", err
		}
	}
	problem = failure.cause.Message()
	slog.Warn("taking a sandbox's disk without its memory", "sandbox", s.id, "error", problem)
	if failure.unfrozen {
		// Nothing else would keep it from writing after the snapshot.
		s.Stop("the sandbox was stopped because it could not be frozen: " + problem)
	}
	info, err := s.Capture(caller, target, false)
	return info, problem, err
}
