package main

import (
	"strings"

	"github.com/coppice/coppice/internal/arch"
)

const (
	// The machine is some tens of times slower than a real one. With a slower clock it spends less of its
	// time on timers, and the services' own timeouts seldom expire.
	slowClock = "FAKETIME=+0 x0.2"
	// With two processors the machine is no faster, and can hang.
	qemuArgs   = "-accel tcg -smp 1 -m 6144 -nodefaults -nic none -display none -no-reboot"
	kernelArgs = "loglevel=3 panic=-1 mitigations=off init_on_alloc=0 cryptomgr.notests"
	// A module does not list the checksums that it needs, so those come first.
	modules = "crc32c_generic virtio_pci virtio_blk 9pnet_virtio 9p ext4 btrfs loop tun veth bridge nf_tables nft_tproxy"
)

// hardware is what differs between architectures.
type hardware struct {
	qemuArgs string
	modules  []string
	// serialPort names a device, once it has a number appended.
	serialPort string
}

var hardwares = map[string]hardware{
	// QEMU emulates only AMD's virtualization. The features that are off are slow to emulate.
	arch.AMD64: {
		qemuArgs: "-M q35 -cpu max,vendor=AuthenticAMD,la57=off,erms=off,fsrm=off,fsrs=off,fsrc=off,fzrm=off,pku=off,pks=off,smap=off",
		modules:  strings.Fields(modules + " kvm_amd"), serialPort: "ttyS",
	},
	// Graviton2 and Ampere Altra have this core.
	arch.ARM64: {qemuArgs: "-M virt,gic-version=3,virtualization=on -cpu neoverse-n1", modules: strings.Fields(modules), serialPort: "ttyAMA"},
}
