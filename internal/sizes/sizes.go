// Package sizes adds and compares sandbox sizes.
package sizes

import coppicev1 "github.com/coppice/coppice/proto/coppice/v1"

// Sum returns a + b.
func Sum(a, b *coppicev1.Size) *coppicev1.Size {
	return &coppicev1.Size{Cpus: a.GetCpus() + b.GetCpus(), MemoryBytes: a.GetMemoryBytes() + b.GetMemoryBytes(), DiskBytes: a.GetDiskBytes() + b.GetDiskBytes()}
}

// Max returns the smallest size that both a and b fit in.
func Max(a, b *coppicev1.Size) *coppicev1.Size {
	return &coppicev1.Size{
		Cpus: max(a.GetCpus(), b.GetCpus()), MemoryBytes: max(a.GetMemoryBytes(), b.GetMemoryBytes()), DiskBytes: max(a.GetDiskBytes(), b.GetDiskBytes()),
	}
}

// Excess names a resource in which size exceeds limit, or returns "" if size fits.
func Excess(size, limit *coppicev1.Size) string {
	switch {
	case size.GetMemoryBytes() > limit.GetMemoryBytes():
		return "memory"
	case size.GetCpus() > limit.GetCpus():
		return "CPU"
	case size.GetDiskBytes() > limit.GetDiskBytes():
		return "disk"
	default:
		return ""
	}
}

// Equal reports whether a and b are the same size.
func Equal(a, b *coppicev1.Size) bool { return Fit(a, b) && Fit(b, a) }

// Fit reports whether the sum of sizes is within limit. It does not allocate.
func Fit(limit *coppicev1.Size, sizes ...*coppicev1.Size) bool {
	var total coppicev1.Size
	for _, size := range sizes {
		total.Cpus, total.MemoryBytes, total.DiskBytes = total.Cpus+size.GetCpus(), total.MemoryBytes+size.GetMemoryBytes(), total.DiskBytes+size.GetDiskBytes()
	}
	return Excess(&total, limit) == ""
}
