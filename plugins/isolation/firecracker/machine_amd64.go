package main

import "debug/elf"

const (
	kernelFormat = "vmlinux"
	hardwareArgs = "i8042.noaux i8042.nomux i8042.dumbkbd "
)

// The fields of /proc/cpuinfo that name a processor's model, and the one that lists its features.
var modelFields, featuresField = []string{"vendor_id", "cpu family", "model"}, "flags"

func checkKernelImage(path string) error {
	image, err := elf.Open(path)
	if err != nil {
		return err
	}
	return image.Close()
}
