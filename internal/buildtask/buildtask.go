// Package buildtask describes what a builder has the guest daemon's program do in a sandbox, whose
// image may have no other program. The builder and the daemon may be of different releases, so
// these types only grow.
package buildtask

const (
	// Program is the daemon's program, under every isolation driver.
	Program = "/proc/1/exe"
	// Flag names the program's flag that takes a Task as JSON.
	Flag = "build-task"
	// MountDir holds the files of a step's mounts. It is covered while they are mounted.
	MountDir = "/.coppice-mounts"
)

// Task is one thing to do. The program says on standard error why it failed.
type Task struct {
	// Mount is mounted in its order.
	Mount []Mount `json:"mount,omitempty"`
	// Unmount undoes Mount, and removes the mount points that it made.
	Unmount bool `json:"unmount,omitempty"`
	// Erase overwrites the files under MountDir with zeros.
	Erase bool `json:"erase,omitempty"`
	// Download is fetched, and its SHA-256 is printed in hexadecimal.
	Download *Download `json:"download,omitempty"`
}

// Mount is a bind mount of Source or File, or else an empty tmpfs.
type Mount struct {
	Target   string `json:"target"`
	ReadOnly bool   `json:"read_only,omitempty"`
	// Source is a file or a directory under MountDir.
	Source string `json:"source,omitempty"`
	File   *File  `json:"file,omitempty"`
	// Bytes limits a tmpfs. Zero is the kernel's default.
	Bytes int64 `json:"bytes,omitempty"`
}

// File is a small file that is kept in memory.
type File struct {
	Content string `json:"content"`
	UID     int    `json:"uid"`
	GID     int    `json:"gid"`
	Mode    uint32 `json:"mode"`
}

// Download is a URL, and the new file to save it in.
type Download struct {
	URL  string `json:"url"`
	Path string `json:"path"`
}
