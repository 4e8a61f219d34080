package main

import (
	"crypto/sha256"
	"encoding/hex"
	"io"
	"os"
	"syscall"
)

// fileVersion changes when a file is replaced or written.
type fileVersion struct {
	device, inode  uint64
	size, modified int64
}

func versionOf(path string) (fileVersion, error) {
	info, err := os.Stat(path)
	if err != nil {
		return fileVersion{}, err
	}
	stat := info.Sys().(*syscall.Stat_t)
	return fileVersion{stat.Dev, stat.Ino, info.Size(), info.ModTime().UnixNano()}, nil
}

func digestFiles(paths ...string) (string, error) {
	digest := sha256.New()
	for _, path := range paths {
		if err := copyFile(digest, path); err != nil {
			return "", err
		}
	}
	return hex.EncodeToString(digest.Sum(nil)), nil
}

func copyFile(to io.Writer, path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = io.Copy(to, file)
	return err
}
