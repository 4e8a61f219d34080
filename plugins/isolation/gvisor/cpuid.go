package main

import (
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// keepCPUIDNative installs a seccomp filter that tells this thread's descendants that the host
// cannot trap CPUID, as is true of many hosts. gVisor then lets the instruction run natively. A
// trapped CPUID takes ten times as long, and the C library runs it about a hundred times whenever a
// program starts.
func keepCPUIDNative() error {
	if runtime.GOARCH != "amd64" {
		return nil
	}
	const (
		archPrctl, setCPUID = 158, 0x1012
		// These are offsets in the kernel's seccomp_data.
		number, architecture, firstArgument = 0, 4, 16

		load   = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS
		unless = unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K
	)
	filter := []unix.SockFilter{
		{Code: load, K: architecture},
		{Code: unless, K: unix.AUDIT_ARCH_X86_64, Jf: 5},
		{Code: load, K: number},
		{Code: unless, K: archPrctl, Jf: 3},
		{Code: load, K: firstArgument},
		{Code: unless, K: setCPUID, Jf: 1},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ERRNO | uint32(unix.ENODEV)},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program))); errno != 0 {
		return os.NewSyscallError("seccomp", errno)
	}
	return nil
}
