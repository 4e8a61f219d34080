package main

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/isolation/firecracker/initrd"
	"github.com/coppice/coppice/plugins/isolation/firecracker/vmm"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

// baseArgs make Firecracker exit when the guest reboots or panics, skip probing for hardware that
// it lacks, and stop one write from dirtying a whole huge page. They also allow overcommit, so
// that, as under gVisor, memory runs out when it is used and not when it is allocated.
const baseArgs = "console=ttyS0 quiet reboot=k panic=-1 pci=off " + hardwareArgs + "swiotlb=noforce " +
	"transparent_hugepage=madvise sysctl.vm.overcommit_memory=1"

var neededModules = []string{"virtio_mmio", "virtio_blk", "virtio_net", "vmw_vsock_virtio_transport", "virtio_balloon", "ext4"}

// dockerModules are for Docker's storage, networks and NAT. A guest loads them when Docker starts.
var dockerModules = []string{
	"overlay", "veth", "br_netfilter", "nf_conntrack_netlink", "nft_compat", "nft_chain_nat",
	"xt_addrtype", "xt_conntrack", "xt_MASQUERADE", "xt_nat", "xt_tcpudp",
}

// kernel is the guest kernel, with its modules and arguments.
type kernel struct {
	path                   string
	modules, dockerModules []string
	args                   string
}

func (d *driver) findKernel() (kernel, error) {
	k := kernel{path: cmp.Or(d.settings.Kernel, pluginDirPath("guest-kernel/vmlinux")), args: d.kernelArgs()}
	info, err := os.Stat(k.path)
	if err != nil {
		return k, fmt.Errorf("there is no guest kernel (%w): run `make firecracker`, or name one in the setting `kernel`", err)
	}
	if info.Mode()&0o004 == 0 {
		return k, fmt.Errorf("each machine runs as a user of its own, who may not read %s: run `chmod a+r` on it", k.path)
	}
	if err := checkKernelImage(k.path); err != nil {
		return k, fmt.Errorf("the setting `kernel` needs an uncompressed %s, and %s is not one: %w", kernelFormat, k.path, err)
	}

	// A kernel that the operator supplies may have every module built in.
	dir := d.settings.KernelModules
	if dir == "" && d.settings.Kernel == "" {
		dir = pluginDirPath("guest-kernel/modules")
	}
	if dir == "" && len(d.settings.ExtraModules) == 0 {
		return k, nil
	}
	if k.modules, err = initrd.Modules(dir, slices.Concat(neededModules, d.settings.ExtraModules)...); err != nil {
		return k, fmt.Errorf("check the settings `kernel_modules` and `extra_modules`: %w", err)
	}
	// A kernel that lacks one of them is still good for everything but Docker.
	k.dockerModules, _ = initrd.Modules(dir, dockerModules...)
	return k, nil
}

// digest changes with anything that would make a guest boot differently.
func (k kernel) digest() (string, error) {
	files, err := digestFiles(slices.Concat([]string{k.path}, k.modules, k.dockerModules)...)
	sum := sha256.Sum256([]byte(files + k.args))
	return hex.EncodeToString(sum[:]), err
}

func (d *driver) kernelArgs() string { return baseArgs + " " + d.settings.KernelArgs }

// commandLine returns the kernel's command line. The part after "--" goes to the guest daemon.
func (d *driver) commandLine(network *isolationv1.Network) (string, error) {
	address, addressErr := netip.ParsePrefix(network.GetGuestAddress())
	gateway, gatewayErr := netip.ParseAddr(network.GetGatewayAddress())
	if err := cmp.Or(addressErr, gatewayErr); err != nil {
		return "", status.Errorf(codes.InvalidArgument, "network: %v", err)
	}
	return fmt.Sprintf("%s -- --channel=vsock:%s --disk=/dev/vda --address=%s --gateway=%s", d.kernelArgs(), channelPort, address, gateway), nil
}

// bootFiles creates the initrd, and returns the files that a jail must be able to read to boot.
func (d *driver) bootFiles(s sandbox, req *isolationv1.StartRequest) (map[string]string, error) {
	k, err := d.findKernel()
	if err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	path := s.path(initrdFile)
	if err := initrd.Write(path, req.GetGuestPath(), k.modules, k.dockerModules); err != nil {
		return nil, fmt.Errorf("assemble the initrd: %w", err)
	}
	return map[string]string{jailKernel: k.path, jailInitrd: path}, os.Chmod(path, 0o644)
}

func (d *driver) setUpBoot(ctx context.Context, machine *vmm.Client, req *isolationv1.StartRequest) error {
	network := req.GetNetwork()
	args, err := d.commandLine(network)
	if err != nil {
		return err
	}
	err = machine.Configure(ctx, vmm.Machine{
		CPUs: req.GetResources().GetCpus(), MemoryBytes: req.GetResources().GetMemoryBytes(),
		Kernel: jailKernel, Initrd: jailInitrd, BootArgs: args,
	})
	if err != nil {
		return err
	}
	return machine.Attach(ctx, vmm.Devices{Disk: jailDisk, Tap: network.GetDevice(), MAC: network.GetGuestMac(), Vsock: jailVsock})
}
