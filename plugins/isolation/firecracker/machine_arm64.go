package main

import (
	"errors"
	"os"
)

const (
	kernelFormat = "arm64 Image"
	hardwareArgs = ""
)

// The fields of /proc/cpuinfo that name a processor's model, and the one that lists its features.
var modelFields, featuresField = []string{"CPU implementer", "CPU part", "CPU variant"}, "Features"

func checkKernelImage(path string) error {
	// Documentation/arch/arm64/booting.rst in Linux describes the header.
	const offset, magic = 56, "ARM\x64"
	image, err := os.Open(path)
	if err != nil {
		return err
	}
	defer image.Close()
	var found [len(magic)]byte
	if _, err := image.ReadAt(found[:], offset); err != nil || string(found[:]) == magic {
		return err
	}
	return errors.New("bad magic number")
}
