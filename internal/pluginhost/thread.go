package pluginhost

import (
	"runtime"
	"sync"
)

var permanentThread = sync.OnceValue(func() chan<- func() {
	jobs := make(chan func())
	go func() {
		runtime.LockOSThread()
		for job := range jobs {
			job()
		}
	}()
	return jobs
})

// onPermanentThread runs job on a thread that never exits. The parent-death signal fires when the
// forking thread exits, and the node ends threads that have entered a namespace.
func onPermanentThread(job func()) {
	done := make(chan struct{})
	permanentThread() <- func() {
		defer close(done)
		job()
	}
	<-done
}
