package main

import (
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/testbed"
)

// BenchmarkLifeOfASession times each step once: run it with -benchtime 1x.
func BenchmarkLifeOfASession(b *testing.B) {
	s := newStack(b, testbed.Btrfs(b, "20G"))
	step := func(name string, run func() int) {
		testbed.Run(b, "sync", "--file-system", s.volume)
		start := time.Now()
		moved := run()
		b.ReportMetric(float64(time.Since(start).Milliseconds()), name+"-ms")
		b.ReportMetric(float64(moved)/mib, name+"-MiB")
	}
	fetch := func(image *local, relatives ...*local) func() int {
		return func() int {
			_, downloaded, err := s.tryFetch(image, relatives...)
			require.NoError(b, err)
			return downloaded
		}
	}

	template := s.image("", "templates/base")
	testbed.Run(b, "cp", "--sparse=always", testbed.BaseImage(b), filepath.Join(template.GetDir(), "disk.ext4"))
	step("template", func() int { return s.store(template) })

	idle := s.clone(template, "acme", "sessions/a/idle")
	s.resize(idle, 10<<30)
	testbed.Run(b, "resize2fs", filepath.Join(idle.GetDir(), "disk.ext4"))
	s.write(idle, "memory/pages", 0, random(0, 8*mib))
	step("idle", func() int { return s.store(idle, template) })

	busy := s.clone(idle, "acme", "sessions/a/busy")
	memory := random(1, 512*mib)
	s.write(busy, "memory/pages", 0, memory)
	s.write(busy, "disk.ext4", 2<<30, random(2, 1<<30))
	step("busy", func() int { return s.store(busy, idle, template) })

	again := s.clone(busy, "acme", "sessions/a/again")
	s.write(again, "disk.ext4", 2<<30, random(3, 5*mib))
	s.write(again, "memory/pages", 0, random(4, 5*mib+page))
	s.write(again, "memory/pages", 5*mib+page, memory[5*mib:])
	step("again", func() int { return s.store(again, busy, template) })
	b.ReportMetric(float64(s.counter("status", "VmHWM"))/1024, "store-RSS-MiB")

	s.restart()
	step("fetch-idle", fetch(idle, template))
	step("fetch-cold", fetch(again))
	b.ReportMetric(float64(s.counter("status", "VmHWM"))/1024, "fetch-RSS-MiB")
}
