package main

import (
	"math"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/isolation"
)

// defaultFirstUID is above the ids of accounts, containers and `coppice up`.
const defaultFirstUID = 0x7ff0_0000

type settings struct {
	Firecracker   string   `json:"firecracker"`
	Jailer        string   `json:"jailer"`
	Kernel        string   `json:"kernel"`
	KernelModules string   `json:"kernel_modules"`
	ExtraModules  []string `json:"extra_modules"`
	KernelArgs    string   `json:"kernel_args"`
	FirstUID      int      `json:"first_uid"`
	ProbeTimeout  duration `json:"probe_timeout"`
}

type duration struct{ time.Duration }

func (d *duration) UnmarshalText(text []byte) (err error) {
	d.Duration, err = time.ParseDuration(string(text))
	return err
}

func readSettings(setup isolation.Setup) (settings, error) {
	chosen := settings{FirstUID: defaultFirstUID, ProbeTimeout: duration{15 * time.Second}}
	if err := setup.Decode(&chosen); err != nil {
		return chosen, err
	}
	const lowest, highest = 1 << 16, math.MaxInt32
	if chosen.FirstUID < lowest || chosen.FirstUID > highest {
		return chosen, status.Errorf(codes.InvalidArgument, "settings: first_uid must be from %d to %d", lowest, highest)
	}
	if chosen.ProbeTimeout.Duration <= 0 {
		return chosen, status.Error(codes.InvalidArgument, "settings: probe_timeout must be above zero, such as 15s")
	}
	return chosen, nil
}
