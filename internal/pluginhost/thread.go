package pluginhost

import (
	"runtime"
	"sync"
)

var lastingThread = sync.OnceValue(func() chan<- func() {
	jobs := make(chan func())
	go func() {
		runtime.LockOSThread()
		for job := range jobs {
			job()
		}
	}()
	return jobs
})

// onLastingThread runs job on a thread that never exits. The parent-death signal
// fires when the thread that forked ends, and the node ends threads that have
// entered a namespace.
func onLastingThread(job func()) {
	done := make(chan struct{})
	lastingThread() <- func() {
		defer close(done)
		job()
	}
	<-done
}
