package pending

// This architecture lacks these calls, so they get numbers that no call has.
const (
	sysCreat = 1<<32 + iota
	sysEpollWait
	sysOpen
	sysPause
	sysPoll
	sysSelect
)
