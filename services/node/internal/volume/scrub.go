package volume

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"

	"github.com/docker/go-units"
	"golang.org/x/sys/unix"
)

// maxReportLine fits dumpe2fs's list for a group in which every other block is free.
const maxReportLine = units.MiB

// Scrub erases what deleted files have left on the disk: in free blocks, in free inodes and in the
// journal. It reads only the filesystem's bitmaps, so its cost does not grow with the files. The
// disk must not be mounted, and must never have been written by a guest's kernel.
func (i Image) Scrub(ctx context.Context) error {
	// This replays the journal, and frees the files that were deleted while they were open.
	if output, err := e2fsprogs(ctx, "e2fsck", "-p", i.Disk()); err != nil && !exitedWith(err, 1) {
		return fmt.Errorf("e2fsck: %w: %s", err, output)
	}
	disk, err := os.OpenFile(i.Disk(), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	s := &scrubber{disk: disk}
	err = eachReportLine(ctx, s.eraseFreeSpace, "dumpe2fs", i.Disk())
	if err == nil && s.hasJournal {
		err = eachReportLine(ctx, s.eraseJournal, "debugfs", "-R", "dump_extents -l <8>", i.Disk())
	}
	if err == nil && (!s.sawGroup || s.hasJournal != s.sawJournal) {
		err = errors.New("dumpe2fs or debugfs has not described the disk as expected")
	}
	return errors.Join(err, disk.Close())
}

// scrubber holds what the reports have said so far.
type scrubber struct {
	disk                                 *os.File
	blockSize, inodeSize, inodesPerGroup int64
	// inodeTable is the first block of the current group's.
	inodeTable                       int64
	hasJournal, sawGroup, sawJournal bool
}

// eraseFreeSpace takes a line from dumpe2fs. Those about one group are indented.
func (s *scrubber) eraseFreeSpace(line string) (err error) {
	if rest, ok := strings.CutPrefix(line, "  Inode table at "); ok {
		_, err = fmt.Sscanf(rest, "%d", &s.inodeTable)
		return err
	}
	name, value, _ := strings.Cut(line, ":")
	switch name {
	case "Block size":
		_, err = fmt.Sscan(value, &s.blockSize)
	case "Inode size":
		_, err = fmt.Sscan(value, &s.inodeSize)
	case "Inodes per group":
		_, err = fmt.Sscan(value, &s.inodesPerGroup)
	case "Journal inode":
		s.hasJournal = true
	case "  Free blocks":
		s.sawGroup = true
		err = eachRange(value, s.eraseBlocks)
	case "  Free inodes":
		if s.inodeTable == 0 || s.inodeSize == 0 || s.inodesPerGroup == 0 {
			return errors.New("the place of the inodes is not known")
		}
		err = eachRange(value, func(first, last int64) error {
			return s.erase(s.inodeTable*s.blockSize+(first-1)%s.inodesPerGroup*s.inodeSize, (last-first+1)*s.inodeSize)
		})
		s.inodeTable = 0
	}
	return err
}

// leafExtent matches the first logical block, and the physical blocks, in a line from debugfs.
var leafExtent = regexp.MustCompile(`^ *\d+/ *\d+ +\d+/ *\d+ +(\d+) - +\d+ +(\d+ - +\d+) +\d+`)

func (s *scrubber) eraseJournal(line string) error {
	found := leafExtent.FindStringSubmatch(line)
	if found == nil {
		return nil
	}
	s.sawJournal = true
	return eachRange(found[2], func(first, last int64) error {
		if found[1] == "0" {
			first++ // This is the journal's superblock.
		}
		return s.eraseBlocks(first, last)
	})
}

func (s *scrubber) eraseBlocks(first, last int64) error {
	if s.blockSize == 0 {
		return errors.New("the size of a block is not known")
	}
	return s.erase(first*s.blockSize, (last-first+1)*s.blockSize)
}

// erase makes a range a hole. Most are holes already, and looking is cheaper.
func (s *scrubber) erase(offset, length int64) error {
	data, err := s.disk.Seek(offset, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) || (err == nil && data >= offset+length) {
		return nil
	}
	return cmp.Or(err, os.NewSyscallError("fallocate", unix.Fallocate(int(s.disk.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, length)))
}

// eachRange calls do for each item of a list such as "5, 8-11".
func eachRange(list string, do func(first, last int64) error) error {
	for item := range strings.FieldsFuncSeq(strings.ReplaceAll(list, " ", ""), func(r rune) bool { return r == ',' }) {
		from, to, _ := strings.Cut(item, "-")
		first, firstErr := strconv.ParseInt(from, 10, 64)
		last, lastErr := strconv.ParseInt(cmp.Or(to, from), 10, 64)
		if err := cmp.Or(firstErr, lastErr); err != nil {
			return err
		}
		if err := do(first, last); err != nil {
			return err
		}
	}
	return nil
}

// eachReportLine runs a program of e2fsprogs, and calls use for each line that it prints.
func eachReportLine(ctx context.Context, use func(string) error, name string, args ...string) error {
	path, err := exec.LookPath(name)
	if err != nil {
		path = "/sbin/" + name
	}
	var complaint strings.Builder
	program := exec.CommandContext(ctx, path, args...)
	program.Env, program.Stderr = []string{"LC_ALL=C"}, &complaint
	report, err := program.StdoutPipe()
	if err := cmp.Or(err, program.Start()); err != nil {
		return err
	}
	lines := bufio.NewScanner(report)
	lines.Buffer(nil, maxReportLine)
	for err == nil && lines.Scan() {
		err = use(lines.Text())
	}
	_, _ = io.Copy(io.Discard, report)
	if err := cmp.Or(err, lines.Err(), program.Wait()); err != nil {
		return fmt.Errorf("%s: %w: %.500s", name, err, &complaint)
	}
	return nil
}
