package vmmtest

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

// calls lists the fields of each call, except deprecated ones and those that the driver does not
// need. A name that ends in "!" is required.
var calls = map[string]rule{
	"PUT /machine-config": object(fields{
		"vcpu_count!": integer(1, 32), "mem_size_mib!": integer(1, math.MaxInt32), "smt": is[bool], "track_dirty_pages": is[bool],
	}),
	"PUT /boot-source": object(fields{"kernel_image_path!": is[string], "initrd_path": is[string], "boot_args": is[string]}),
	"PUT /drives/": object(fields{
		"drive_id!": is[string], "is_root_device!": is[bool], "path_on_host!": is[string], "is_read_only!": is[bool],
		"cache_type": oneOf("Unsafe", "Writeback"), "io_engine": oneOf("Sync", "Async"),
	}),
	"PATCH /drives/":           object(fields{"drive_id!": is[string], "path_on_host": is[string]}),
	"PUT /network-interfaces/": object(fields{"iface_id!": is[string], "host_dev_name!": is[string], "guest_mac": is[string]}),
	"PUT /vsock":               object(fields{"guest_cid!": integer(3, math.MaxUint32), "uds_path!": is[string]}),
	"PUT /balloon": object(fields{
		"amount_mib!": integer(0, math.MaxUint32), "deflate_on_oom!": is[bool], "free_page_reporting": is[bool],
	}),
	"PUT /actions": object(fields{"action_type!": oneOf("InstanceStart")}),
	"PATCH /vm":    object(fields{"state!": oneOf("Paused", "Resumed")}),
	"PUT /snapshot/create": object(fields{
		"snapshot_path!": is[string], "mem_file_path!": is[string], "snapshot_type": oneOf("Full", "Diff"),
	}),
	"PUT /snapshot/load": object(fields{
		"snapshot_path!": is[string], "track_dirty_pages": is[bool], "resume_vm": is[bool],
		"mem_backend!":      object(fields{"backend_type!": oneOf("File", "Uffd"), "backend_path!": is[string]}),
		"network_overrides": list(object(fields{"iface_id!": is[string], "host_dev_name!": is[string]})),
	}),
}

// idFields names the field that repeats the end of a call's path.
var idFields = map[string]string{"PUT /drives/": "drive_id", "PATCH /drives/": "drive_id", "PUT /network-interfaces/": "iface_id"}

type (
	rule   func(value any) error
	fields map[string]rule
)

func is[Kind any](value any) error {
	if wanted, ok := value.(Kind); !ok {
		return fmt.Errorf("%v is not a %T", value, wanted)
	}
	return nil
}

func integer(lowest, highest float64) rule {
	return func(value any) error {
		if number, ok := value.(float64); !ok || number != math.Trunc(number) || number < lowest || number > highest {
			return fmt.Errorf("%v is not an integer from %v to %v", value, lowest, highest)
		}
		return nil
	}
}

func oneOf(allowed ...any) rule {
	return func(value any) error {
		if !slices.Contains(allowed, value) {
			return fmt.Errorf("%v is not one of %v", value, allowed)
		}
		return nil
	}
}

func list(each rule) rule {
	return func(value any) error {
		items, _ := value.([]any)
		for _, item := range items {
			if err := each(item); err != nil {
				return err
			}
		}
		return is[[]any](value)
	}
}

func object(known fields) rule {
	return func(value any) error {
		given, _ := value.(map[string]any)
		for name := range given {
			if known[name] == nil && known[name+"!"] == nil {
				return fmt.Errorf("unknown field %s", name)
			}
		}
		for name, check := range known {
			name, required := strings.CutSuffix(name, "!")
			if field, present := given[name]; present || required {
				if err := check(field); err != nil {
					return fmt.Errorf("%s: %w", name, err)
				}
			}
		}
		return nil
	}
}
